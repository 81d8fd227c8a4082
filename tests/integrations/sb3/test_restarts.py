import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete
from gymnasium.vector import SyncVectorEnv
from gymnasium.wrappers.vector import NumpyToTorch
from stable_baselines3 import PPO
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack

import nanguard_env as ng

from ...batch.test_restarts import LASTING, members
from ...helpers import Scripted, bad


def play(env, steps):
    env.reset()
    return [env.step(np.zeros((3, 2), np.float32)) for _ in range(steps)]


@pytest.mark.parametrize("vector", [DummyVecEnv, SubprocVecEnv], ids=["dummy", "subproc"])
def test_a_lasting_fault_is_cut_as_a_guard_on_each_sub_env_would(vector):
    script = LASTING | {0: {**bad(), "in_episodes": [2, 3]}}
    env = ng.guard(vector(members(script)), fault_reward=-5)
    each = [lambda make=make: ng.guard(make(), fault_reward=-5) for make in members(script)]
    for ours, theirs in zip(play(env, 25), play(DummyVecEnv(each), 25), strict=True):
        for at in range(3):
            np.testing.assert_allclose(ours[at], theirs[at], rtol=1e-6)
        for key in ("terminal_observation", "TimeLimit.truncated"):
            assert [str(one.get(key)) for one in ours[3]] == [str(v.get(key)) for v in theirs[3]]
    assert [ng.stats(env)[name] for name in ("bridged", "cut", "retried")] == [2, 1, 2]
    env.close()


def test_a_restarted_row_has_the_info_of_its_reset():
    script = {0: {"info": {"action_mask": np.int8([0, 1])}, "in_episodes": [2]}}
    script[1] = {"info": {"action_mask": np.int8([0, 0])}}
    env = ng.guard(DummyVecEnv(members(script, action_space=Discrete(2))))
    env.reset()
    assert env.step(np.zeros(3, int))[2].tolist() == [False, True, False]
    assert env.reset_infos[1]["action_mask"].tolist() == [0, 1]


def strict_monitors():
    return DummyVecEnv(
        [lambda make=make: Monitor(make(), None, False) for make in members(LASTING)]
    )


@pytest.mark.parametrize(
    "make", [strict_monitors, lambda: VecFrameStack(DummyVecEnv(members(LASTING)), 2)]
)
def test_a_reset_that_would_fail_or_go_round_a_wrapper_is_never_tried(make):
    with pytest.raises(ng.NanGuardError, match=r"Pass restart=.*Or guard each sub-env"):
        play(ng.guard(make()), 8)


def test_ppo_dies_of_a_stuck_sub_env_bare_and_lives_guarded():
    def train(wrap):
        env = wrap(DummyVecEnv([Scripted, lambda: Monitor(Scripted(LASTING))]))
        PPO("MlpPolicy", env, n_steps=32, n_epochs=1, seed=0, device="cpu").learn(128)
        return env

    with pytest.raises(ValueError, match="nan"):
        train(lambda env: env)
    assert ng.stats(train(ng.guard))["cut"] == 1


def test_check_takes_a_vec_env():
    result = ng.check(lambda: DummyVecEnv(members({3: bad()})), max_steps=100)
    assert [(one.fault.sub_env, one.fault.step) for one in result.findings] == [(1, 3)]


def test_gymnasiums_own_batch_of_tensors_restarts_a_row():
    env = ng.guard(NumpyToTorch(SyncVectorEnv(members(LASTING))))
    env.reset()
    steps = [env.step(torch.zeros(3, 2)) for _ in range(6)]
    assert torch.stack([step[0][1, 1] for step in steps]).tolist() == [1, 1, 1, 1, 0, 1]
    assert steps[3][3].tolist() == [False, True, False]
