"""Gymnasium's vector envs."""

import gc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

import nanguard_env as ng

from ...helpers import NAN, Scripted, bad, files, incidents
from .helpers import summary, unguarded


def glitchy():
    return Scripted({3: bad()})


def spawned(makers):
    return AsyncVectorEnv(makers, context="spawn")


def play(envs, steps=5):
    envs.action_space.seed(0)
    envs.reset(seed=0)
    return [envs.step(envs.action_space.sample()) for _ in range(steps)]


def is_finite(steps):
    return all(np.isfinite(step[0]).all() for step in steps)


class Gathering(VectorEnv):
    """A batch of sub-envs that the guard has never heard of."""

    def __init__(self, makers):
        self.parts, self.num_envs = [make() for make in makers], len(makers)
        self.action_space = gym.vector.utils.batch_space(self.parts[0].action_space, 2)

    def reset(self, *, seed=None, options=None):
        return np.stack([part.reset(seed=seed)[0] for part in self.parts]), {}

    def step(self, actions):
        results = [part.step(action) for part, action in zip(self.parts, actions, strict=True)]
        return *map(np.stack, list(zip(*results, strict=True))[:4]), {}


@pytest.mark.parametrize("kind", [SyncVectorEnv, spawned, Gathering])
def test_sub_envs_are_guarded_and_their_batch_is_not(kind):
    envs = kind([glitchy] * 2)
    assert is_finite(play(envs))
    assert kind is Gathering or ng.stats(envs)["bridged"] == 2
    envs.close()
    assert "env faults: 2 " in summary() and "Guarded envs: Scripted (2).\n" in summary()


@pytest.mark.parametrize("kind", [SyncVectorEnv, spawned, Gathering])
def test_a_scripts_own_guard_around_the_batch_decides_alone(kind):
    batch = kind([glitchy] * 2)
    batch.single_observation_space = glitchy().observation_space
    batch.single_action_space = glitchy().action_space
    envs = ng.guard(batch, fault_reward=-99.0)
    assert play(envs)[2][1].tolist() == [-99, -99]
    assert [incident.sub_env for incident in incidents()] == [0, 1]
    envs.close()
    name = "Gathering" if kind is Gathering else "Scripted"
    assert f"Guarded envs: {name} under the script's own guard" in summary()


def test_a_batch_that_calls_envs_only_to_reset_is_guarded_itself():
    class Seeded(CartPoleVectorEnv):
        def reset(self, **keywords):
            Scripted().reset()
            return super().reset(**keywords)

    play(envs := Seeded(4))
    envs.state[0, 1] = NAN
    assert np.isfinite(envs.step(np.zeros(4, int))[0]).all() and "envs: Seeded.\n" in summary()


def test_a_healthy_native_batch_is_the_same():
    with unguarded():
        bare = play(gym.make_vec("CartPole-v1", 4), 60)
    assert data_equivalence(play(gym.make_vec("CartPole-v1", 4), 60), bare, exact=True)
    assert files() == [] and "Guarded envs: CartPoleVectorEnv.\n" in summary()


def test_a_native_batch_is_guarded_beneath_its_wrappers():
    envs = gym.wrappers.vector.NormalizeObservation(gym.make_vec("CartPole-v1", 4))
    play(envs)
    envs.unwrapped.state[0, 1] = NAN
    assert np.isfinite(envs.step(np.zeros(4, int))[0]).all()
    assert incidents()[0].sub_env == 1


def test_a_native_batch_that_is_misread_stays_open_and_runs_as_it_would_have():
    envs = gym.make_vec("CartPole-v1", 4).unwrapped
    envs.single_observation_space = gym.spaces.Box(0, 1, (7,))
    assert play(envs)[-1][0].shape == (4, 4)
    gc.collect()
    assert not envs.closed and files() == []
    assert "Not guarded: CartPoleVectorEnv. observation has never" in summary()
