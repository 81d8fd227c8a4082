import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard_env as ng

from ..adapters.test_contract import HAS_MODES, Unknown
from ..adapters.test_vector import MODES, SPAWNED, play
from ..helpers import FREE, NAN, Scripted, bad, incidents
from ..test_docs import snippets

needs_modes = pytest.mark.skipif(not HAS_MODES, reason="Gymnasium 1.0 cannot reset one sub-env")
LASTING = {t: {**bad(), "in_episodes": [1]} for t in range(2, 11)}
SAME_STEP = {"autoreset_mode": "SameStep"} if HAS_MODES else {}


def members(script, **settings):
    return [functools.partial(Scripted, one, **settings) for one in ({}, script, {})]


def assert_same(ours, theirs):
    """Of two lists of results, whose notes may differ."""
    assert len(ours) == len(theirs)
    for own, other in zip(ours, theirs, strict=True):
        for at in range(len(own) - 1):
            np.testing.assert_array_equal(own[at], other[at])
        for key in ("final_obs", "_final_obs", "_final_info"):
            assert str(own[-1].get(key)) == str(other[-1].get(key))


@needs_modes
@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("vector", [SyncVectorEnv, SPAWNED], ids=["sync", "async"])
def test_a_lasting_fault_is_cut_as_a_guard_on_each_sub_env_would(vector, mode):
    script = LASTING | {0: {**bad(), "in_episodes": [2, 3]}}
    script[5] = {"raises": AssertionError("stepped after its cut"), "in_episodes": [1]}
    env = ng.guard(vector(members(script), **mode), fault_reward=-5)
    each = [lambda make=make: ng.guard(make(), fault_reward=-5) for make in members(script)]
    ours, theirs = play(env, 25, mode), play(SyncVectorEnv(each, **mode), 25, mode)
    assert_same(ours, theirs)
    assert [ng.stats(env)[name] for name in ("bridged", "cut", "retried")] == [2, 1, 2]
    env.close()


@needs_modes
@settings(max_examples=60)
@given(
    st.sampled_from(MODES),
    st.dictionaries(st.integers(0, 6), st.sets(st.integers(1, 5), min_size=1), max_size=6),
)
def test_any_faults_give_what_a_guard_on_each_sub_env_gives(mode, faults):
    script = {t: {**bad(t=t), "in_episodes": episodes} for t, episodes in faults.items()}
    options = {"fault_reward": -5, "record_dir": None}
    env = ng.guard(SyncVectorEnv(members(script, length=6), **mode), **options)
    each = [lambda make=make: ng.guard(make(), **options) for make in members(script, length=6)]
    each = SyncVectorEnv(each, **mode)
    assert_same(play(env, 20, mode), play(each, 20, mode))
    assert ng.stats(env) == ng.stats(each)


@needs_modes
def test_a_restarted_row_has_the_info_and_the_mask_of_its_new_episode():
    script = {0: {"info": {"action_mask": np.int8([0, 1]), "level": 7}}}
    script[1] = {"info": {"action_mask": np.int8([0, 0]), "score": 3}, "in_episodes": [1]}
    env = ng.guard(SyncVectorEnv(members(script, action_space=Discrete(2)), **SAME_STEP))
    env.reset()
    *_, truncated, infos = env.step([0, 1, 0])
    assert truncated.tolist() == infos["_final_info"].tolist() == [False, True, False]
    assert (infos["action_mask"][1].tolist(), infos["level"][1]) == ([0, 1], 7)
    assert (infos["final_info"]["score"][1], infos["_score"][1]) == (3, False)


@needs_modes
def test_a_reset_by_the_caller_takes_the_place_of_a_restart_that_is_due():
    env = ng.guard(SPAWNED(members(LASTING)))
    assert play(env, 4, {})[-1][3].tolist() == [False, True, False]
    assert env.get_attr("resets") == (1, 1, 1)
    assert play(env, 1, {})[-1][0].tolist() == [[1, 1, 1]] * 3
    env.close()


@needs_modes
def test_the_lead_up_of_a_later_fault_begins_with_the_restart():
    script = LASTING | {1: {"reward": NAN, "in_episodes": [2]}}
    play(ng.guard(SyncVectorEnv(members(script), **SAME_STEP)), 5, {})
    assert [step.observation.tolist() for step in incidents()[-1].recent] == [[0] * 3, [1] * 3]


@needs_modes
@pytest.mark.parametrize("mode", MODES[:2], ids=str)
def test_frequent_cuts_stop_the_run(mode):
    env = ng.guard(SyncVectorEnv(members({t: bad() for t in (1, 2, 3)}, length=50), **mode))
    with pytest.raises(ng.NanGuardError, match=r"episodes were cut short.*fault_budget"):
        play(env, 200, mode)


@needs_modes
@pytest.mark.slow
def test_one_bad_moment_for_every_row_is_within_the_budget():
    env = ng.guard(SyncVectorEnv([lambda: Scripted(LASTING)] * 150))
    play(env, 8, {})
    assert ng.stats(env)["cut"] == 150


@needs_modes
def test_resets_that_keep_failing_stop_the_run():
    with pytest.raises(ng.NanGuardError, match="All 8 resets"):
        ng.guard(SyncVectorEnv(members({0: bad()}))).reset()


@needs_modes
def test_a_wrapper_that_keeps_nothing_is_restarted_through():
    env = ng.guard(gym.wrappers.vector.TransformObservation(SyncVectorEnv(members(LASTING)), plus))
    assert play(env, 5, {})[-1][0][:, 0].tolist() == [105, 100, 105]


def plus(observations):
    return observations + 100


def test_a_wrapper_that_may_keep_something_is_never_gone_round():
    bare = SyncVectorEnv(members(LASTING))
    with pytest.raises(ng.NanGuardError, match=r"of Unknown over SyncVectorEnv. Pass restart="):
        play(ng.guard(Unknown(bare)), 5, {})
    assert [env.resets for env in bare.envs] == [1, 1, 1]


ANSWERS = {
    "its rows": lambda batch, rows: batch.state.T[rows],
    "the whole batch": lambda batch, rows: batch.state.T,
    "a list": lambda batch, rows: batch.state.T[rows].tolist(),
    "with an info": lambda batch, rows: (batch.state.T, {}),
    "a pair for each": lambda batch, rows: [(batch.state[:, row], {}) for row in rows],
}


def broken_cart(answer):
    bare = gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point")

    def restart(rows):
        bare.state[:, rows], bare.steps[rows] = 0.01, 0
        return answer(bare, rows)

    env = ng.guard(bare, restart=restart)
    env.reset(seed=0)
    bare.state[1, 5] = NAN
    return env


@pytest.mark.parametrize("answer", ANSWERS.values(), ids=ANSWERS)
def test_restart_serves_a_batch_that_ignores_reset_mask(answer):
    env, twin = broken_cart(answer), gym.make_vec("CartPole-v1", 8)
    twin.reset(seed=0)
    steps, others = [], np.arange(8) != 5
    for step in range(6):
        steps.append(env.step(actions := np.full(8, step % 2)))
        np.testing.assert_array_equal(steps[-1][0][others], twin.step(actions)[0][others])
    assert [step[3][5] for step in steps] == [False, False, True, False, False, False]
    assert (steps[3][0][5].tolist(), steps[3][1][5]) == ([np.float32(0.01)] * 4, 0)
    assert (steps[3][0].dtype, ng.stats(env)["faults"]) == (np.float32, 3)


@pytest.mark.parametrize("answer", [lambda batch, rows: None, lambda batch, rows: batch.state])
def test_a_restart_that_returns_something_else_is_told_so(answer):
    env = broken_cart(answer)
    with pytest.raises(ng.NanGuardError, match=r"restart= must return .* given \(1\)"):
        for step in range(4):
            env.step(np.full(8, step % 2))
    assert ng.stats(env)["by_kind"] == {"nan": 3}


@needs_modes
def test_restart_may_return_a_dict_for_each_row():
    good, space = {"a": np.ones(3, np.float32)}, Dict(a=FREE)
    script = {t: {"observation": {"a": bad()["observation"]}} for t in (1, 2, 3)}
    bare = SyncVectorEnv(members(script, observation_space=space, good=good), **SAME_STEP)
    env = ng.guard(Unknown(bare), restart=lambda rows: [bare.envs[at].reset()[0] for at in rows])
    observations, *_, infos = play(env, 3, {})[-1]
    assert observations["a"].tolist() == [[1, 1, 1]] * 3
    assert infos["final_obs"][1]["a"].tolist() == [0, 1, 0]


def test_restart_is_refused_where_it_means_nothing():
    with pytest.raises(ValueError, match="restart= is for a batch"):
        ng.guard(Scripted(), restart=print)
    with pytest.raises(ValueError, match="restart= is for a batch"):
        ng.register("CartPole-v1", restart=print)
    with pytest.raises(ValueError, match="restart must be a function"):
        ng.guard(SyncVectorEnv([Scripted]), restart=True)


def test_the_recipe_for_restart():
    names = {"ng": ng, "batch": gym.make_vec("CartPole-v1", 4)}
    exec(*snippets("docs/recovery.md"), names)
    names["envs"].reset(seed=0)
    names["batch"].state[0, 2] = NAN
    for step in range(6):
        names["envs"].step(np.full(4, step % 2))
    assert (np.isfinite(names["batch"].state).all(), ng.stats(names["envs"])["cut"]) == (True, 1)
