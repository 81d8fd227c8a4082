import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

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
    assert [(one.sub_env, one.step) for one in (first, second, third)] == [(63, 4), (63, 10), (63, 4)]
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
    with pytest.raises(ng.NanGuardError, match="sub-env 5"):
        for _ in range(3):
            assert np.isfinite(env.step(np.zeros(8, int))[0]).all()


def test_nested_observations_and_dict_actions():
    space, actions = Dict(a=Tuple([FREE, Discrete(3)])), Dict(move=Box(0, 4, (1,)), pick=Discrete(2))
    good = {"a": (np.ones(3, np.float32), 1)}
    script = {1: {"observation": {"a": (bad()["observation"], 2)}}}
    env = ng.guard(SyncVectorEnv([lambda s=s: Scripted(s, space, actions, good=good) for s in ({}, script)]))
    env.reset()
    observations, *_, infos = env.step({"move": np.float32([[0], [1]]), "pick": np.array([0, 1])})
    assert observations["a"][0].tolist() == [[1, 1, 1], [0, 1, 0]]
    assert infos["nanguard"]["field"].tolist() == [None, "observation.a.0"]
    assert incidents()[0].env_action["move"].tolist() == [4]
