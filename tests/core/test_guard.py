"""What the contract cannot ask of every kind of env."""

import functools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import nanguard_env as ng
from nanguard_env.core.guard import guard_of

from ..adapters.test_vector import SPAWNED, guarded
from ..helpers import FREE, NAN, ZERO, Scripted, bad, episode, files
from ..multi_agent_envs import Pair, TurnTaking

MOVES = {"a": 0, "b": ZERO}


@pytest.fixture
def silence():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ng.NanGuardWarning)
        yield


def test_a_listener_hears_of_a_fault_after_it_is_recorded_and_before_it_raises():
    env, heard = ng.guard(Scripted({1: bad()}), on_fault="raise"), []
    guard_of(env).listen(lambda event: heard.append((event.path, ng.stats(env)["raised"])))
    with pytest.raises(ng.NanGuardError):
        episode(env)
    assert heard == [(str(files()[0].absolute()), 1)]


def test_with_one_listener_alone_nothing_warns_raises_or_resets_again(silence):
    env, heard = ng.guard(Scripted({0: bad(), 1: {"raises": KeyError()}})), []
    guard_of(env).listen_alone(heard.append)
    env.reset()
    env.step(ZERO)
    assert [event.decision.response for event in heard] == ["retried", "raised"]
    assert env.unwrapped.resets == 1


@pytest.mark.parametrize(
    ("stack", "options", "named"),
    [
        (ng.CheckFinite, {}, "NormalizeAction, RecordIncidents, ClampObservation"),
        (ng.guard, {"record_dir": "elsewhere"}, "differ in RecordIncidents\\."),
        (ng.guard, {"normalize_actions": False}, "ClampAction, NormalizeAction\\."),
        (ng.guard, {"observation_bounds": (-1, 1)}, "differ in ClampObservation\\."),
    ],
)
def test_a_guard_over_a_stack_from_a_spec_names_what_it_leaves_undone(stack, options, named):
    env = stack(gym.make(EnvSpec("Scripted-v0", Scripted)))
    env = gym.make(env.spec)
    with pytest.warns(ng.NanGuardWarning, match=named):
        assert ng.guard(env, **options) is env


def test_a_guard_over_the_same_stack_from_a_spec_says_nothing(silence):
    spec = EnvSpec.from_json(ng.guard("Hopper-v5", observation_bounds=(-9, 9)).spec.to_json())
    env = gym.make(spec)
    assert ng.guard(env, observation_bounds=(-9, 9)) is env


def test_options_for_a_guard_over_guarded_sub_envs_get_a_warning():
    with pytest.warns(ng.NanGuardWarning, match="guarded already.*Give on_fault to those"):
        ng.guard(gym.vector.SyncVectorEnv([guarded]), on_fault="raise")


def test_the_faults_of_guarded_workers_are_counted_even_after_close():
    env = ng.guard(SPAWNED([functools.partial(guarded, {1: bad()})]))
    env.reset()
    env.step(ZERO[None])
    env.close()
    assert (ng.stats(env)["faults"], ng.stats(env)["steps"]) == (1, 1)


def test_mujoco_in_workers_is_called_out_unless_each_is_guarded(silence):
    for env_id in ("Hopper-v5", ng.register("Hopper-v5")):
        batch = SPAWNED([functools.partial(gym.make, gym.spec(env_id))])
        if env_id == "Hopper-v5":
            with pytest.raises(ng.NanGuardWarning, match=r"worker process.*Guard each sub-env"):
                ng.guard(batch)
        else:
            assert guard_of(ng.guard(batch)).limits.alarm is None
        batch.close()


def test_a_batch_hears_the_alarm_of_a_real_env_in_a_later_episode():
    env = ng.guard(gym.make_vec("HalfCheetah-v5", 2, "sync", max_episode_steps=3), on_fault="raise")
    env.reset(seed=0)
    for _ in range(5):
        env.step(np.zeros((2, 6), np.float32))
    env.unwrapped.envs[1].unwrapped.data.qvel[3] = 1e12
    with pytest.raises(ng.NanGuardError, match=r"alarm.*sub-env 1 at step 2"):
        env.step(np.zeros((2, 6), np.float32))


def test_agents_that_share_out_one_mujoco_env_hear_its_alarm():
    bare = Pair()
    bare.single_agent_env = gym.make("HalfCheetah-v5")
    env = ng.guard(bare)
    env.reset()
    bare.single_agent_env.reset()
    bare.single_agent_env.unwrapped.data.qvel[3] = 1e12
    bare.single_agent_env.step(np.zeros(6, np.float32))
    assert env.step(MOVES)[3] == {"a": True, "b": True}


class Central(Pair):
    state_space = FREE

    def __init__(self, bad_steps):
        super().__init__()
        self.bad_steps = bad_steps

    def state(self):
        return np.float32([1, 2, NAN if self.members["a"].t in self.bad_steps else 3])


@pytest.mark.parametrize(
    ("bad_steps", "counts", "length"), [([1], (1, 0), 10), ([1, 2, 3], (3, 1), 4), ([0], (1, 1), 1)]
)
def test_the_state_has_one_fault_a_step_however_often_it_is_read(bad_steps, counts, length):
    env = ng.guard(Central(bad_steps))
    env.reset()
    while env.agents:
        for _ in range(3):
            state = env.state()
            assert np.isfinite(state).all()
            state[:] = NAN  # each reader gets a copy of its own
        env.step(MOVES)
    stats = ng.stats(env)
    assert ((stats["faults"], stats["cut"]), stats["steps"]) == (counts, length)


def test_so_has_the_view_of_an_agent_that_waits_for_its_turn():
    env = ng.guard(TurnTaking({1: bad(t=1)}))
    env.reset()
    env.step(ZERO)
    assert [env.observe("b").tolist() for _ in range(3)] == [[1, 0, 1]] * 3
    assert (ng.stats(env)["faults"], ng.stats(env)["cut"]) == (1, 0)


def test_an_incident_of_several_agents_is_not_played_on_an_env_with_one():
    env = ng.guard(Pair({1: bad()}))
    env.reset()
    env.step(MOVES)
    result = ng.replay(files()[0], Scripted)
    assert (result.outcome, "several agents" in result.message) == ("impossible", True)
