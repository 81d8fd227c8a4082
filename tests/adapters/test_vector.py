import contextlib
import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from hypothesis import given
from hypothesis import strategies as st

import nanguard_env as ng

from ..helpers import FREE, NAN, Scripted, bad, files, incidents

# Gymnasium 1.0 has only the first.
MODES = [{"autoreset_mode": mode} for mode in getattr(gym.vector, "AutoresetMode", ())] or [{}]
SPAWNED = functools.partial(AsyncVectorEnv, context="spawn")


def guarded(script=None, **options):
    return ng.guard(Scripted(script), **options)


def play(env, steps, mode):
    results = [env.reset(seed=0)]
    for _ in range(steps):
        results.append(env.step(np.zeros(env.action_space.shape, np.float32)))
        ended = results[-1][2] | results[-1][3]
        if "DISABLED" in str(mode) and ended.any():
            results.append(env.reset(options={"reset_mask": ended}))
    return results


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize("vector", [SyncVectorEnv, SPAWNED], ids=["sync", "async"])
def test_one_guarded_sub_env_recovers_and_the_other_goes_on(vector, mode):
    lasting = {t: {**bad(), "in_episodes": [1]} for t in range(2, 10)}
    env = vector([guarded, functools.partial(guarded, lasting)], **mode)
    steps = [result for result in play(env, 8, mode) if len(result) == 5]
    assert [step[0][0, 0] for step in steps] == list(range(1, 9))
    assert np.isfinite([step[0] for step in steps]).all()
    assert [step[3].tolist() for step in steps].index([False, True]) == 3
    stats = ng.stats(env)
    assert (stats["faults"], stats["cut"], stats["episodes"]) == (3, 1, 3)
    env.close()


def test_a_workers_error_reaches_the_parent():
    env = SPAWNED([functools.partial(guarded, {1: bad()}, on_fault="raise")])
    with pytest.raises(ng.NanGuardError, match="NaN in observation") as caught:
        play(env, 1, {})
    assert files()[0].name in str(caught.value)


def test_stats_of_unguarded_workers_is_refused_without_killing_them():
    env = SPAWNED([Scripted])
    with pytest.raises(ValueError, match="no guard"):
        ng.stats(env)
    assert len(play(env, 1, {})) == 2
    env.close()


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_fault_in_the_last_of_64_leaves_the_other_63_as_they_were(mode):
    script = {4: {**bad(t=4), "reward": NAN}, 10: bad(t=10)}

    def batch():
        return SyncVectorEnv([Scripted] * 63 + [lambda: Scripted(script)], **mode)

    env = ng.guard(batch())
    for ours, bare in zip(play(env, 25, mode), play(batch(), 25, mode), strict=True):
        for own, theirs in zip(ours[:-1], bare[:-1], strict=True):
            np.testing.assert_array_equal(own[:63], theirs[:63])
            assert np.isfinite(own).all()
        if "final_obs" in ours[-1]:
            assert ours[-1]["final_obs"][63].tolist() == [10, 9, 10]
    first, second, third = incidents()[:3]
    assert [(one.sub_env, one.step) for one in (first, second, third)] == [
        (63, 4),
        (63, 10),
        (63, 4),
    ]
    assert [step.observation[0] for step in third.recent] == [0, 1, 2, 3, 4]
    assert ng.stats(env)["episodes"] == 64 * 3


def test_a_natively_batched_env():
    bare = gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point")
    env = ng.guard(bare)
    env.reset(seed=0)
    for _ in range(50):
        env.step(env.action_space.sample())
    assert ng.stats(env)["faults"] == 0
    env.reset(seed=0)
    bare.state[1, 5] = NAN
    steps = [env.step(np.full(8, step % 2)) for step in range(6)]
    twin = gym.make_vec("CartPole-v1", 8, vectorization_mode="vector_entry_point")
    twin.reset(seed=0)
    others = np.arange(8) != 5
    for at, step in enumerate(steps):
        assert np.isfinite(step[0]).all()
        np.testing.assert_array_equal(step[0][others], twin.step(np.full(8, at % 2))[0][others])
    assert [step[3][5] for step in steps] == [False, False, True, False, False, False]
    assert (np.abs(steps[3][0][5]).max() <= 0.05, steps[3][1][5]) == (True, 0)
    assert (ng.stats(env)["faults"], bare.steps[5]) == (3, 2)


def test_a_natively_batched_env_with_a_bad_reset():
    class Misplaced(CartPoleVectorEnv):
        def reset(self, **keywords):
            super().reset(**keywords)
            self.state[0, 1] = NAN
            return self.state.T.astype(np.float32), {}

    env = ng.guard(bare := Misplaced(3))
    seen = [env.reset(seed=0)[0]]
    steps = [env.step(np.full(3, step % 2)) for step in range(4)]
    assert np.isfinite([*seen, *(step[0] for step in steps)]).all()
    assert [step[3][1] for step in steps] == [True, False, False, False]
    assert np.isfinite(bare.state).all() and ng.stats(env)["faults"] == 1


def test_a_pool_that_is_no_vector_env_is_refused():
    class OldPool(Scripted):
        all_env_ids, is_async, recv = np.arange(4), False, None

    with pytest.raises(TypeError, match=r"EnvPool 0\.8"):
        ng.guard(OldPool())


def test_nested_observations_and_dict_actions():
    space, actions = (
        Dict(a=Tuple([FREE, Discrete(3)])),
        Dict(move=Box(0, 4, (1,)), pick=Discrete(2)),
    )
    good = {"a": (np.ones(3, np.float32), 1)}
    script = {1: {"observation": {"a": (bad()["observation"], 2)}}}
    env = ng.guard(
        SyncVectorEnv([lambda s=s: Scripted(s, space, actions, good=good) for s in ({}, script)]),
        annotate_info="text",
    )
    env.reset()
    observations, *_, infos = env.step({"move": np.float32([[0], [1]]), "pick": np.array([0, 1])})
    assert observations["a"][0].tolist() == [[1, 1, 1], [0, 1, 0]]
    assert infos["nanguard"]["field"].tolist() == [None, "observation.a.0"]
    assert incidents()[0].env_action["move"].tolist() == [4]


def two(script=None, **settings):
    return SyncVectorEnv([lambda: Scripted(**settings), lambda: Scripted(script, **settings)])


@given(
    st.sampled_from([MultiDiscrete([5, 5]), MultiBinary(3), Discrete(4, start=2)]),
    st.integers(0, 99),
)
def test_discrete_actions_pass_through(space, seed):
    env = ng.guard(two(action_space=space))
    env.reset()
    env.action_space.seed(seed)
    actions = env.action_space.sample()
    env.step(actions)
    np.testing.assert_array_equal(env.unwrapped.envs[1].received[0], actions[1])


def test_it_looks_through_clip_action():
    inner = Scripted(action_space=Box(2, 6, (1,)))
    around_each = SyncVectorEnv([lambda: gym.wrappers.ClipAction(inner)])
    for batch in (around_each, gym.wrappers.vector.ClipAction(SyncVectorEnv([lambda: inner]))):
        env = ng.guard(batch)
        env.reset()
        env.step([[1.0]])
        assert inner.received.pop().tolist() == [6]


def test_a_faulty_steps_reward_is_not_the_worst_healthy_one():
    env = ng.guard(two({1: {**bad(), "reward": -1e9}, 3: {"reward": NAN}}))
    assert [step[1][1] for step in play(env, 3, {})[1:]] == [-1e9, -0.2, -0.3]


def test_a_bad_reward_beside_a_reset_observation_is_repaired():
    class Careless(gym.vector.VectorWrapper):
        def step(self, actions):
            observations, rewards, *rest = self.env.step(actions)
            return observations, np.where(rewards == 0, NAN, rewards), *rest

    assert np.isfinite(play(ng.guard(Careless(two(length=2))), 3, {})[-1][1]).all()


@pytest.mark.parametrize("last", [[1, 0], [0, 0]])
def test_masks_with_a_part_for_each_key(last):
    def line(mask):
        return {"info": {"action_mask": {"a": np.int8([1, 1]), "b": np.int8(mask)}}}

    env = ng.guard(
        two({0: line([0, 1]), 1: line(last)}, action_space=Dict(a=Discrete(2), b=Discrete(2)))
    )
    env.reset()
    with contextlib.suppress(ng.NanGuardError):
        env.step({"a": [0, 0], "b": [1, 1]})
    assert ng.stats(env)["by_kind"] == ({} if any(last) else {"empty_mask": 1})
