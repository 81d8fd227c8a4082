import gymnasium as gym
import numpy as np
import pytest

import nanguard_env as ng

from ..helpers import Scripted, bad, episode, files


def test_alone_it_repairs_and_counts_and_writes_nothing():
    env = ng.CheckFinite(Scripted({2: bad()}))
    steps = episode(env)
    assert steps[1][4] == {"nanguard": {"bridged": 1, "cut": 0, "retried": 0}}
    assert (ng.stats(env)["steps"], ng.stats(env)["episodes"], files()) == (10, 1, [])


@pytest.mark.parametrize("action", [None, [0.0], "left"])
def test_a_malformed_action_is_the_policys_fault(action):
    env = ng.CheckFinite(Scripted())
    env.reset()
    with pytest.raises(ng.NanGuardError, match="policy sent a malformed action"):
        env.step(action)


def test_a_step_before_reset_is_no_fault_of_the_env():
    with pytest.raises(gym.error.ResetNeeded):
        ng.guard("CartPole-v1").step(0)
    assert files() == []


def test_a_normaliser_beneath_it_gets_a_warning_because_one_nan_poisons_it():
    with pytest.warns(ng.NanGuardWarning, match="NormalizeObservation is beneath"):
        env = ng.CheckFinite(gym.wrappers.NormalizeObservation(Scripted({2: bad()})))
    assert len(episode(env)) == 4
    above = gym.wrappers.NormalizeObservation(ng.CheckFinite(Scripted({2: bad()})))
    assert np.isfinite([step[0] for step in episode(above)]).all()


def test_it_has_action_masks_only_if_the_env_does():
    env = Scripted(action_space=gym.spaces.Discrete(2))
    assert not hasattr(ng.guard(env), "action_masks")
    env.action_masks = lambda: [True, False]
    assert ng.guard(env).action_masks() == [True, False]


def test_the_old_gym_api_is_named():
    class FourValues(Scripted):
        def step(self, action):
            return super().step(action)[:4]

    class NoSeed(Scripted):
        def reset(self):
            return super().reset()[0]

    for kind in (FourValues, NoSeed):
        old_api = pytest.warns(ng.NanGuardWarning, match="old Gym API")
        with old_api, pytest.raises((ValueError, TypeError)):
            episode(ng.guard(kind()))
