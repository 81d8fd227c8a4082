"""Trainers that need a venv of their own, which `.ci/run` makes."""

import runpy
from pathlib import Path

import gymnasium as gym
import mo_gymnasium as mo
import numpy as np
import pytest
import torch
from tianshou.env import DummyVectorEnv
from torchrl.envs import GymWrapper, PendulumEnv, PettingZooWrapper

import nanguard_env as ng
from examples.trainers import tianshou_ppo, torchrl_qmix
from nanguard_env.integrations.torch import guard_optimizer

from ..helpers import NAN, incidents, python
from ..learner.learners import is_finite
from .envs import Glitchy

ZOO = """
import gymnasium as gym
import nanguard_env as ng
from tests.trainers.envs import Glitchy

gym.register("Mine-v0", Glitchy)
ng.register("Mine-v0", id="MineGuarded-v0")
"""
ZOO_SETTINGS = """
MineGuarded-v0:
  policy: MlpPolicy
  n_timesteps: 512
  n_steps: 128
  callback: nanguard_env.integrations.sb3.NanGuardCallback
"""


def test_tianshous_ppo_dies_bare_and_trains_guarded():
    with pytest.raises(ValueError, match="Expected parameter loc"):
        tianshou_ppo.train(DummyVectorEnv([Glitchy] * 2))
    envs = DummyVectorEnv([lambda: ng.guard(Glitchy())] * 2)
    assert is_finite(tianshou_ppo.train(envs).state_dict())
    assert ng.stats(envs.workers[0].env)["bridged"] > 50


def test_tianshou_cannot_store_notes_of_text():
    with pytest.raises(RuntimeError, match="Encountered NaNs in buffer"):
        tianshou_ppo.train(DummyVectorEnv([lambda: ng.guard(Glitchy(), annotate_info="text")] * 2))


def test_torchrls_qmix_ends_in_nan_bare_and_trains_guarded():
    def action_values(env):
        return torchrl_qmix.train(env)[0].module(torch.ones(2, 1))

    assert action_values(torchrl_qmix.Meeting()).isnan().all()
    env = ng.guard(torchrl_qmix.Meeting())
    assert action_values(env).isfinite().all()
    assert ng.stats(env)["by_kind"]["nan"] > 0
    assert ng.replay(incidents()[0].path).origin.operation == "gap / np.abs(gap)"


def test_torchrls_wrappers_take_guarded_envs():
    assert GymWrapper(ng.guard(Glitchy())).rollout(10)["next", "observation"].isfinite().all()
    team = PettingZooWrapper(ng.guard(torchrl_qmix.Meeting()), return_state=True)
    steps = team.rollout(300, break_when_any_done=False)
    assert steps["next", "agent", "observation"].isfinite().all()
    assert {incident.env_name for incident in incidents()} == {"Glitchy", "Meeting"}


@pytest.mark.parametrize("example", [tianshou_ppo, torchrl_qmix])
def test_the_examples_run(example):
    assert "train" in runpy.run_path(example.__file__, run_name="__main__")


def test_rl_zoo_takes_a_guarded_id_and_the_callback():
    Path("my_envs.py").write_text(ZOO)
    command = "-m rl_zoo3.train --algo ppo --gym-packages my_envs --conf-file ppo.yml"

    def train(env_id):
        Path("ppo.yml").write_text(ZOO_SETTINGS.replace("MineGuarded-v0", env_id))
        return python(*command.split(), "--env", env_id, "--eval-freq", 256)

    assert "nan" in train("Mine-v0").stderr
    result = train("MineGuarded-v0")
    assert result.returncode == 0, result.stderr[-3000:]
    assert "nanguard_env summary" in result.stderr and "beneath the guard" not in result.stderr
    assert Path("logs/ppo/MineGuarded-v0_1/best_model.zip").exists()


def test_a_cleanrl_loop_that_guards_its_sub_envs_and_its_optimizer():
    def make_env():
        env = gym.wrappers.RecordEpisodeStatistics(ng.guard(Glitchy()))
        return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))

    envs, agent = gym.vector.SyncVectorEnv([make_env] * 2), torch.nn.Linear(3, 2)
    guard_optimizer(optimizer := torch.optim.Adam(agent.parameters()), agent, env=envs)
    envs.reset(seed=0)
    assert all(np.isfinite(envs.step(envs.action_space.sample())[0]).all() for _ in range(30))
    (agent.weight.sum() * NAN).backward()
    with pytest.warns(ng.NanGuardWarning, match="the env had 6 faults"):
        optimizer.step()


def spoilt(env):
    return gym.wrappers.TransformReward(env, lambda reward: reward * [1, NAN])


def test_mo_gymnasium_alone_scalarised_and_batched():
    def make():
        return mo.make("deep-sea-treasure-v0")

    def reward_of(env, action=0):
        env.reset(seed=0)
        return env.step(action)[1]

    assert reward_of(ng.guard(make())).tolist() == reward_of(make()).tolist() == [0, -1]
    assert reward_of(ng.guard(mo.wrappers.LinearReward(make(), np.ones(2)))) == -1
    assert reward_of(mo.wrappers.LinearReward(ng.guard(make()), np.ones(2))) == -1
    assert incidents() == []
    assert reward_of(ng.guard(spoilt(make()))).tolist() == [0, 0]
    envs = ng.guard(mo.wrappers.vector.MOSyncVectorEnv([make, lambda: spoilt(make())]))
    assert reward_of(envs, [0, 0]).tolist() == [[0, -1], [0, -1]]
    assert [(one.sub_env, one.index) for one in incidents()] == [(None, (1,)), (1, (1,))]


def test_torchrl_takes_a_guarded_batch_and_its_own_envs_are_refused():
    envs = gym.vector.SyncVectorEnv([Glitchy] * 2, autoreset_mode="SameStep")
    steps = GymWrapper(ng.guard(envs)).rollout(30, break_when_any_done=False)
    assert steps["next", "observation"].isfinite().all()
    with pytest.raises(TypeError, match="written for TorchRL"):
        ng.guard(PendulumEnv())
