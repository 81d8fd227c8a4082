import copy
import pickle
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.utils.env_checker import check_env

import nanguard_env as ng

from .gymnasium_ids import HEALTHY_IDS
from .helpers import Scripted, bad, episode, files, python

ODD_OPTIONS = {
    "record_dir": Path("out"),
    "observation_bounds": (-np.ones(4), np.float32(9)),
    "max_magnitude": {"reward": np.float32(100)},
    "fill": {"observation": {"nan": 0}},
    "recover_from": (KeyError,),
}


def outcome(checker, env):
    try:
        checker(env, skip_render_check=True)
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("env_id", HEALTHY_IDS)
def test_gymnasiums_checker_passes_wherever_it_does_bare(env_id):
    env = ng.guard(env_id)
    assert outcome(check_env, env) in (None, outcome(check_env, gym.make(env_id)))
    assert (ng.stats(env)["faults"], files()) == (0, [])


@pytest.mark.parametrize("env_id", ["Hopper-v5", "CartPole-v1", "Taxi", "Blackjack-v1"])
def test_a_healthy_env_gives_the_same_values_and_random_streams(env_id):
    def run(env):
        env.action_space.seed(0)
        np.random.seed(0)
        steps = [episode(env, seed=seed) for seed in (0, None, None)]
        return repr(steps), np.random.rand(), env.np_random.random()

    with warnings.catch_warnings():
        warnings.simplefilter("error", ng.NanGuardWarning)
        assert run(ng.guard(env_id)) == run(gym.make(env_id))


def test_specs_round_trip_through_json_and_make_vec():
    env = ng.guard("CartPole-v1", **ODD_OPTIONS)
    again = gym.make(EnvSpec.from_json(env.spec.to_json()))
    assert (str(again), again.spec, again.observation_space) == (
        str(env),
        env.spec,
        env.observation_space,
    )
    vector = gym.make_vec(env.spec, 2)
    vector.reset()
    vector.step([0, 0])
    assert ng.stats(vector)["steps"] == 2


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_goes_on_from_where_the_original_was(clone):
    env = ng.guard(Scripted({3: bad()}, action_space=gym.spaces.Box(0, 5, (2,))))
    env.reset()
    env.step([0, 0])
    twin = clone(env)
    assert [twin.step([0, 0])[0][1] for _ in range(2)] == [2, 2]
    assert (ng.stats(twin)["faults"], ng.stats(env)["faults"], len(files())) == (1, 0, 1)
    assert episode(clone(ng.guard("Hopper-v5")))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"on_fault": "warn"}, "'recover' or 'raise'"),
        ({"action_bounds": (2, 1)}, "low <= high"),
        ({"action_bounds": 5}, r"'auto', \(low, high\)"),
        ({"action_bounds": {"action.x": (0, 1)}}, "Valid fields: action."),
        ({"observation_bounds": ([0, 0], [1, 1])}, r"shape \(3,\)"),
        ({"observation_bounds": (0, np.inf)}, "must be finite"),
        ({"observation_bounds": "none"}, "'auto', 'keep'"),
        ({"max_magnitude": -1}, "positive"),
        ({"fill": {"observation": {"inf": 1}}}, "'nan', 'posinf' or 'neginf'"),
        ({"fill": {"lidar": {"nan": 1}}}, "Valid fields: observation, action, reward"),
        ({"fault_reward": float("nan")}, "finite"),
        ({"fault_budget": 50}, "from 0 to 1"),
        ({"recover_from": "no.such.Error"}, "dotted names"),
        ({"max_history_mb": 1e4}, "up to 128"),
        ({"on_nan": "raise"}, "Valid options: on_fault, record_dir"),
    ],
    ids=str,
)
def test_a_wrong_option_fails_at_construction(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ng.guard(Scripted(), **options)


def test_guarding_twice():
    env = ng.guard("Pendulum-v1")
    assert ng.guard(env) is env
    with pytest.raises(ValueError, match="guarded already"):
        ng.guard(env, on_fault="raise")


def test_what_is_no_env_is_refused():
    with pytest.raises(TypeError, match="call it first"):
        ng.guard(Scripted)


def test_importing_loads_no_heavy_library_and_registers_nothing():
    result = python(
        "-c",
        "import sys, gymnasium as gym; ids = set(gym.registry); import nanguard_env as ng\n"
        "ng.guard('CartPole-v1').reset()\n"
        "print({'torch', 'ray', 'rich', 'matplotlib', 'pettingzoo'} & set(sys.modules),"
        " set(gym.registry) - ids)",
    )
    assert result.stdout == "set() set()\n", result.stderr
