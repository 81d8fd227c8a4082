"""One Gymnasium env."""

import copy
import functools
import gc
import inspect
import pickle
import threading
import warnings
import weakref

import cloudpickle
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.utils.env_checker import check_env, data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard_env as ng

from ...buggy_envs import BUGGY
from ...helpers import FREE, INF, NAN, UNIT, ZERO, Scripted, bad, episode, files, incidents, said
from ...live_runs import EPISODES, STRATEGIES, episodes, judge
from .helpers import give, summary, unguarded


def is_finite(steps):
    return all(np.isfinite(step[0]).all() and np.isfinite(step[1]) for step in steps)


def test_a_fault_is_repaired_recorded_and_summed_up():
    with unguarded():
        assert not is_finite(episode(Scripted({3: bad()})))
    with said() as messages:
        steps = episode(env := Scripted({3: bad()}))
    assert is_finite(steps) and steps[2][4]["nanguard"]["bridged"] == 1
    assert (len(messages), len(incidents()), ng.stats(env)["bridged"]) == (1, 1, 1)
    assert summary().splitlines()[:2] == [
        "nanguard_env summary: env faults: 1 (nan); steps bridged: 1. Incidents written: 1. "
        "See them with `nanguard list`.",
        "  Guarded envs: Scripted.",
    ]
    assert "No origin was found for nan in observation of Scripted." in summary()


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Pendulum-v1", "Blackjack-v1", "Hopper-v5"])
def test_a_healthy_env_plays_as_it_does_bare(env_id):
    def play():
        env = gym.make(env_id)
        env.action_space.seed(0)
        return [episode(env, seed=seed) for seed in (0, None)], env.spec

    with unguarded():
        bare = play()
    with said() as messages:
        guarded = play()
    assert data_equivalence(guarded[0], bare[0], exact=True) and guarded[1] == bare[1]
    assert (messages, files()) == ([], [])
    assert "no faults" in summary() and "Guarded envs: none" not in summary()


@settings(max_examples=30)
@given(
    low=st.sampled_from([-INF, -1e10, -3.0, 0.0]),
    high=st.sampled_from([0.5, 1.0, 1e10, INF]),
    dtype=st.sampled_from([np.float32, np.float64]),
    values=st.lists(st.floats(-1e9, 1e9), min_size=2, max_size=2),
    form=st.sampled_from([list, np.float32, np.float64]),
)
def test_the_env_gets_the_very_action_and_keeps_its_spaces(low, high, dtype, values, form):
    space, action = Box(low, high, (2,), dtype), form(values)
    env = Scripted(action_space=space, length=2)
    episode(env, action)
    assert env.received[0] is action and ng.stats(env)["steps"] == 2
    assert env.action_space is space and env.observation_space is FREE


@pytest.mark.parametrize(("most", "bounds"), [(INF, "no bounds"), (1e10, "huge bounds")])
def test_actions_that_need_other_spaces_are_told_once(most, bounds):
    with said() as messages:
        for _ in range(3):
            episode(Scripted(action_space=Box(-most, most, (2,))), ZERO)
    assert messages == [] and f"The actions of Scripted have {bounds}" in summary()
    assert summary().count("env = ng.guard(env, action_bounds=(-1, 1))") == 1


class Particular(Scripted):
    def reset(self, level=1, seed=42):
        self.given = level, seed
        return super().reset(seed=seed)

    def step(self, u, repeats=1):
        self.answer = [*super().step(u)]
        return self.answer


def test_an_env_has_the_scripts_own_arguments_and_gives_its_own_objects():
    env = Particular({2: bad()})
    env.reset(3)
    assert env.given == (3, 42)
    assert env.step(u=ZERO) is env.answer
    assert np.isfinite(env.step(ZERO, repeats=2)[0]).all()


def test_a_call_with_wrong_arguments_raises_as_it_would_and_is_no_fault():
    env = Particular({2: bad()})
    with pytest.raises(TypeError, match="options"):
        env.reset(options={})
    assert files() == []
    env.reset()
    assert is_finite([env.step(ZERO), env.step(ZERO)])


def test_it_is_beneath_statistics_and_normalisers():
    env = gym.wrappers.RecordEpisodeStatistics(Scripted({3: bad() | {"reward": NAN}}))
    steps = episode(gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env)))
    assert is_finite(steps) and np.isfinite(steps[-1][4]["episode"]["r"])


class Holder(gym.Env):
    observation_space, action_space = FREE, UNIT

    def __init__(self):
        self.env = Scripted({3: bad()})
        self.reset()

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed)

    def step(self, action):
        return self.env.step(action)


def test_an_env_within_an_env_is_guarded_once():
    assert is_finite(episode(Holder()))
    assert "env faults: 1 " in summary() and "Guarded envs: Holder.\n" in summary()


class Counting(Scripted):
    calls = 0

    def step(self, action):
        self.calls += 1
        return super().step(action)


def test_a_step_that_goes_round_the_guard_runs_once():
    env = Counting()
    env.reset()
    Counting.step(env, ZERO)
    assert (env.calls, len(env.received)) == (1, 1)


def test_a_step_that_is_patched_on_the_object_runs_once_and_is_named():
    env, calls = Scripted(), []
    env.reset()
    env.step = functools.partial(lambda step, a: calls.append(a) or step(a), env.step)
    with said() as messages:
        episode(env)
    assert len(calls) == len(env.received) == 10
    assert "Not guarded: Scripted. Its `step`" in summary() and len(messages) == 1


def test_a_step_that_is_patched_on_the_class_is_guarded():
    class Patched(Scripted):
        pass

    env = Patched()
    Patched.step = lambda self, action: (np.full(3, NAN), *Scripted.step(self, action)[1:])
    assert is_finite(episode(env))


@pytest.mark.parametrize("change", ["a patch", "another class", "cloudpickle"])
def test_an_env_in_use_stays_guarded_when_its_class_changes(change):
    class Own(Scripted):
        def reset(self, **keywords):
            return super().reset(**keywords)

        def step(self, action):
            return super().step(action)

    class Other(Own):
        def step(self, action):
            return super().step(action)

    episode(env := Own({3: bad()}))
    if change == "a patch":
        Own.step = lambda self, action: Scripted.step(self, action)
    elif change == "another class":
        env.__class__ = Other
    else:
        assert pickle.loads(cloudpickle.dumps(Own)) is Own
    assert is_finite(episode(env)) and len(env.received) == 20


def test_a_class_whose_own_new_never_calls_its_bases_is_guarded():
    class Compiled(Scripted):
        def __new__(cls, script):
            return object.__new__(cls)

        def step(self, action):
            return super().step(action)

    assert is_finite(episode(Compiled({3: bad()})))


def test_an_env_whose_step_is_never_called_does_not_pass_for_guarded():
    Scripted().reset()
    assert "Guarded envs: none." in summary() and "never stepped: Scripted." in summary()


def test_a_planners_copies_share_one_quota_and_give_the_line():
    class Root(Scripted):
        def step(self, action):
            observation, *rest = super().step(action)
            return np.sqrt(2.5 - observation), *rest

    (env := Root()).reset()
    for _ in range(25):
        twin = copy.deepcopy(env)
        assert is_finite([twin.step(ZERO) for _ in range(3)])
    assert len(files()) == 15 and "np.sqrt(2.5 - observation)" in summary()


def test_classes_and_objects_look_as_they_did():
    class Plain(gym.Env):
        pass

    assert str(inspect.signature(Plain)) == "()"
    with pytest.raises(TypeError, match="takes no arguments"):
        Plain(render_mode=None)
    with unguarded():
        episode(bare := Counting())
    episode(env := Counting())
    assert type(env) is Counting and vars(env).keys() == vars(bare).keys()
    assert list(inspect.signature(Counting).parameters)[:2] == ["script", "observation_space"]
    assert list(inspect.signature(env.step).parameters) == ["action"]
    assert inspect.getfullargspec(env.step).args == list(env.step.__code__.co_varnames)
    assert "self.calls += 1" in inspect.getsource(env.step)
    check_env(gym.make("CartPole-v1").unwrapped, skip_render_check=True)
    assert files() == []


@pytest.mark.parametrize("dumps", [pickle.dumps, cloudpickle.dumps])
def test_a_pickle_holds_nothing_of_ours_and_is_guarded_when_it_is_loaded(dumps):
    class Local(Scripted):
        def step(self, action):
            return super().step(action)

    env = (Scripted if dumps is pickle.dumps else Local)({3: bad()})
    episode(env)
    data = dumps([env, env.step, vars(env)])
    assert b"nanguard" not in data
    twin, step, attributes = pickle.loads(data)
    assert type(attributes) is dict and step.__self__ is twin
    assert is_finite(episode(twin))


@pytest.mark.parametrize("make_copy", [copy.copy, copy.deepcopy])
def test_a_copy_steps_itself_and_gets_a_guard_at_its_first_nan(make_copy):
    env = type("Scripted", (Scripted,), {})({2: bad()})  # a class that has had no fault
    env.reset()
    twin = make_copy(env)
    assert is_finite([twin.step(ZERO)]) and "Guarded envs: none." in summary()
    assert is_finite([twin.step(ZERO)]) and "Guarded envs: Scripted (2).\n" in summary()
    assert (env.t, twin.t, ng.stats(env)["faults"], ng.stats(twin)["faults"]) == (0, 2, 0, 1)


def test_a_copy_that_lasts_gets_the_whole_guard():
    env = Scripted({1002: bad(1e20)}, length=2000)
    with unguarded():
        env.reset()
    twin = copy.deepcopy(env)
    assert max(twin.step(ZERO)[0].max() for _ in range(1003)) == 1003


def test_an_env_that_the_script_drops_is_collected():
    def used():
        episode(env := Scripted())
        return weakref.ref(env)

    reference = used()
    gc.collect()
    assert reference() is None


def test_each_thread_is_guarded():
    class Waiting(Scripted):
        def step(self, action):
            if self.t == 2:
                barrier.wait(10)
            return super().step(action)

    barrier, played = threading.Barrier(2), []
    threads = [
        threading.Thread(target=lambda: played.append(episode(Waiting({3: bad()})))) for _ in "ab"
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert list(map(is_finite, played)) == [True, True]


def test_spaces_that_a_reset_sets_or_changes_are_followed():
    class Growing(gym.Env):
        action_space, size = Discrete(2), 0

        def reset(self, *, seed=None, options=None):
            self.size += 1
            self.observation_space = getattr(self, "observation_space", Dict())
            self.observation_space["x"] = Box(0, 1, (self.size,))
            return {"x": np.zeros(self.size, np.float32)}, {}

        def step(self, action):
            seen = np.full(self.size, NAN if self.size == 3 else 0, np.float32)
            return {"x": seen}, 0.0, True, False, {}

    env = Growing()
    seen = [episode(env)[0][0]["x"].tolist() for _ in range(3)]
    assert seen == [[0], [0, 0], [0, 0, 0]]
    assert "env faults: 1 " in summary() and "Guarded envs: Growing.\n" in summary()


class FourValues(Scripted):
    def step(self, action):
        return super().step(action)[:4]


class Batched(Scripted):
    num_envs, single_action_space = 4, UNIT


class Masked(Scripted):
    def action_masks(self):
        raise NotImplementedError


@pytest.mark.parametrize(
    ("make", "action", "reason"),
    [
        (FourValues, ZERO, "expected 5, got 4"),
        (Batched, ZERO, "holds a batch of sub-envs"),
        (lambda: Masked(action_space=Discrete(2)), 0, "NotImplementedError"),
        (lambda: Scripted(good=np.zeros(5)), ZERO, "observation has never had its declared"),
        (lambda: Scripted({1: {"reward": [1.0, 2.0]}}), ZERO, "reward has never had its declared"),
        (Scripted, "left", "does not fit its action_space"),
    ],
)
def test_what_the_guard_cannot_read_runs_as_it_would_have_and_is_named(make, action, reason):
    def play(env):
        return [env.reset(seed=0), *(env.step(action) for _ in range(3)), env.resets, env.t]

    with unguarded():
        bare = play(make())
    with said() as messages:
        assert data_equivalence(play(env := make()), bare)
    assert len(messages) == 1 and reason in messages[0] and files() == []
    assert summary().startswith("nanguard_env summary: nothing was guarded.")
    assert f"Not guarded: {type(env).__name__}. " in summary() and reason in summary()


def test_an_env_of_the_old_package_is_guarded_behind_a_shim_and_else_named():
    import gym as old
    from shimmy import GymV26CompatibilityV0

    class Old(old.Env):
        observation_space, action_space = old.spaces.Box(-9, 9, (1,)), old.spaces.Discrete(2)

        def reset(self, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            return np.full(1, NAN, np.float32), 0.0, True, False, {}

    assert is_finite(episode(GymV26CompatibilityV0(env=Old())))
    assert "Not guarded" not in summary()
    assert not is_finite(episode(Old()))
    assert "Not guarded: Old. It is written for the old package gym" in summary()


def test_the_envs_own_exception_is_recorded_and_passed_on():
    error = ZeroDivisionError()
    with pytest.raises(ZeroDivisionError) as raised:
        episode(Scripted({2: {"raises": error}}))
    assert raised.value is error and incidents()[0].kind == "exception"
    give(recover_from=["ZeroDivisionError"])
    assert len(episode(Scripted({2: {"raises": error}}))) == 2
    give(recover_from=["no_such.Error"])
    with pytest.raises(ng.NanGuardError, match=r"'no_such\.Error' is neither"):
        Scripted().reset()


def test_options_apply_and_advice_names_the_flag():
    give(on_fault="raise", max_magnitude=100, fill={"observation": {"posinf": 7}})
    assert episode(Scripted({1: bad(INF)}))[0][0][1] == 7
    with pytest.raises(ng.NanGuardError, match=r"--max-magnitude \"\{'observation': "):
        episode(Scripted({1: bad(1e3)}))
    give(fill={"action": {"nan": 0.25}})
    episode(env := Scripted(), np.float32([NAN, 0]))
    assert env.received[0].tolist() == [0.25, 0]


@pytest.mark.parametrize("prepare", [lambda env: env, copy.deepcopy, episode])
def test_a_scripts_own_guard_decides_alone(prepare):
    bare = Scripted({3: bad() | {"in_episodes": [2]}})
    episode(bare) if prepare is episode else setattr(bare, "resets", 1)
    env = ng.guard(bare, fault_reward=-99.0)
    env = copy.deepcopy(env) if prepare is copy.deepcopy else env
    assert min(step[1] for step in episode(env)) == -99
    assert ng.stats(env)["faults"] == len(incidents()) == 1
    assert "env faults: 1 " in summary()
    assert "Guarded envs: Scripted under the script's own guard.\n" in summary()


def test_check_only_borrows_an_env():
    env = Scripted({3: bad()})
    assert not ng.check(env, max_steps=50, record_dir=None).ok
    assert "env faults" not in summary()
    assert is_finite(episode(env))
    assert not ng.check(env, max_steps=50, record_dir=None).ok
    assert "env faults: 1 " in summary()


class Prices(gym.Env):
    observation_space, action_space = Box(-INF, INF, (1,)), Discrete(2)

    def __init__(self, table, config):
        self.table, self.row = table, config.pop("start")

    def reset(self, *, seed=None, options=None):
        self.t = self.row
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([np.log(self.table.close[self.t])]), 0.0, self.t == 5, False, {}


@pytest.mark.parametrize("by_id", [False, True])
def test_its_incident_replays_with_the_arguments_that_the_env_was_built_with(by_id):
    def make():
        return Prices(pd.DataFrame({"close": [1.0, 2, 3, 4, -5, 6]}), {"start": 2})

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        episode(gym.make(gym.envs.registration.EnvSpec("Prices-v0", make)) if by_id else make())
    result = ng.replay(incidents()[0])
    assert result.reproduced and result.origin.operation == "np.log(self.table.close[self.t])"


@pytest.mark.parametrize("name", ["HeadingToGoal", "DrainingTank", "MarketFrame"])
def test_the_run_names_the_line(name):
    assert line_heard(BUGGY[name]) in ("line", "cell")
    assert f"of {name}: " in summary()


def line_heard(kind):
    for strategy in STRATEGIES:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            env = kind()
            try:
                episodes(env, strategy, 10 * EPISODES, lambda: "Origin" in summary_of(caught))
            except ng.NanGuardError as error:
                warnings.warn(str(error), stacklevel=1)
        if ng.stats(env)["faults"]:
            return judge(kind, [str(one.message) for one in caught])


def summary_of(caught):
    return " ".join(str(one.message) for one in caught[-3:])
