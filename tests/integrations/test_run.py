"""`nanguard run` on whole training scripts."""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from ..helpers import incidents, nanguard, python
from ..run import scripts
from ..run.scripts import summary, weights, write
from ..run.test_inside import run_inside

pytestmark = pytest.mark.slow

SB3 = """
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv, VecNormalize

if __name__ == "__main__":
    how = {"vec_env_cls": SubprocVecEnv, "vec_env_kwargs": {"start_method": "spawn"}}
    envs = VecNormalize(make_vec_env(Pump, 2, seed=0, **how))
    if sys.argv[1:]:
        model = PPO.load(sys.argv[1], env=envs)
    else:
        model = PPO("MlpPolicy", envs, n_steps=32, n_epochs=2, seed=0)
    model.learn(128).save("model"), envs.save("statistics")
    show(model.policy.parameters())
"""
CLEANRL = """
import torch

def make():
    env = gym.wrappers.RecordEpisodeStatistics(gym.make("Pump-v0"))
    return gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(env))

gym.register("Pump-v0", Pump)
torch.manual_seed(0)
envs, actor = gym.vector.SyncVectorEnv([make] * 2), torch.nn.Linear(2, 1)
optimizer = torch.optim.Adam(actor.parameters())
observations, _ = envs.reset(seed=0)
for update in range(60):
    policy = torch.distributions.Normal(actor(torch.Tensor(observations)), 1.0)
    actions = policy.sample()
    observations, rewards, *_ = envs.step(actions.numpy())
    loss = -(policy.log_prob(actions)[:, 0] * torch.Tensor(rewards)).mean()
    if "FAULT_EVERY" in os.environ and update % 20 == 10:
        loss = loss + (0 * actor.bias).sqrt().sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
show(actor.parameters())
"""


def test_simulators_vec_envs_and_optimizers():
    run_inside("test_with_torch.py")


def test_sb3_with_workers_is_the_same_to_the_bit_and_saves_nothing_of_ours():
    write(SB3)
    said = scripts.assert_same_to_the_bit("train.py")
    assert "Guarded envs: Pump (2).\n  Guarded learners: PPO." in said
    with zipfile.ZipFile("model.zip") as model:
        saved = [*map(model.read, model.namelist()), Path("statistics").read_bytes()]
    assert not any(b"nanguard" in data for data in saved)


def test_sb3_with_workers_dies_bare_and_resumes_from_its_checkpoint(monkeypatch):
    write(SB3)
    weights(python("train.py"))
    shutil.move("model.zip", "healthy.zip")
    monkeypatch.setenv("FAULT_EVERY", "23")
    scripts.assert_dies_of_nan(python("train.py", "healthy.zip"))
    scripts.assert_is_given_its_line(nanguard("run", "train.py", "healthy.zip"))


def test_a_cleanrl_loop_is_the_same_to_the_bit():
    write(CLEANRL)
    assert "Guarded learners: Adam of actor." in scripts.assert_same_to_the_bit("train.py")


def test_a_cleanrl_loop_is_given_the_lines_of_its_env_and_its_loss(monkeypatch):
    write(CLEANRL)
    monkeypatch.setenv("FAULT_EVERY", "23")
    scripts.assert_dies_of_nan(python("train.py"))
    said = scripts.assert_is_given_its_line(nanguard("run", "train.py"))
    assert "updates skipped: 3" in said and "loss = loss + (0 * actor.bias).sqrt().sum()" in said


def test_a_run_that_dies_of_a_wrappers_nan_says_so_in_the_summary():
    spoilt = 'gym.wrappers.TransformObservation(gym.make("Pump-v0"), np.log, None)'
    write(CLEANRL.replace('gym.make("Pump-v0")', spoilt))
    result = nanguard("run", "train.py")
    assert result.returncode == 1 and summary(result).startswith(": the run died of bad numbers.")
    assert "It was made above the guard, by" in summary(result)


def test_each_process_of_torchrun_is_guarded(monkeypatch):
    write(CLEANRL)
    monkeypatch.setenv("FAULT_EVERY", "23")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    launcher = "torchrun --nproc-per-node 2 --master-addr 127.0.0.1 --local-addr 127.0.0.1"
    result = nanguard("run", "--", *launcher.split(), "train.py")
    assert result.returncode == 0 and result.stdout.count("True") == 2, result.stderr[-3000:]
    assert "Guarded envs: Pump (4)." in summary(result) and "skipped: 6" in summary(result)
    assert {incident.fault.side for incident in incidents()} == {"env", "learner"}
