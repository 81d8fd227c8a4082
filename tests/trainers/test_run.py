"""`nanguard run` on other people's training commands, and sweeps."""

import json
import zipfile
from pathlib import Path

import gymnasium as gym
import optuna
import torch

from ..helpers import files, nanguard, python
from ..run import scripts
from ..run.scripts import summary, weights, write
from ..test_docs import snippets

ZOO = "-m rl_zoo3.train --algo ppo --env Pump-v0 --gym-packages pumps --conf-file ppo.yml"
ZOO += " --seed 1 --eval-freq 64 --eval-episodes 1 --verbose 0"
SETTINGS = "Pump-v0: {policy: MlpPolicy, n_timesteps: 128, n_steps: 32, n_envs: 2, normalize: true}"
RSL = """
import torch
from rsl_rl.runners import OnPolicyRunner
from tests.trainers.test_rsl_rl import Walkers, train_cfg

torch.manual_seed(0)
faults = {step: step % 4 for step in range(5, 60, 7)} if "FAULT_EVERY" in os.environ else {}
runner = OnPolicyRunner(Walkers(faults), train_cfg())
runner.learn(4)
show(runner.alg.actor.parameters())
"""


def zoo_weights(run):
    with zipfile.ZipFile(f"logs/ppo/Pump-v0_{run}/Pump-v0.zip") as model:
        assert not any(b"nanguard" in model.read(name) for name in model.namelist())
        return torch.load(model.open("policy.pth"))


def test_rl_zoo_is_the_same_to_the_bit_and_survives_what_kills_it_bare(monkeypatch):
    write("gym.register('Pump-v0', Pump)", "pumps.py")
    Path("ppo.yml").write_text(SETTINGS)
    assert python(*ZOO.split()).returncode == 0
    healthy = nanguard("run", *ZOO.split())
    torch.testing.assert_close(zoo_weights(2), zoo_weights(1), rtol=0, atol=0)
    assert "Guarded envs: Pump (3).\n  Guarded learners: PPO." in summary(healthy)
    assert "NanGuardWarning" not in healthy.stderr

    monkeypatch.setenv("FAULT_EVERY", "23")
    assert "Expected parameter loc" in python(*ZOO.split()).stderr
    assert f"pumps.py:{scripts.LINE} " in summary(nanguard("run", *ZOO.split()))
    assert all(one.isfinite().all() for one in zoo_weights(4).values())


def test_rsl_rl_on_an_env_with_no_base_class(monkeypatch):
    write(RSL)
    said = scripts.assert_same_to_the_bit("train.py")
    assert "Guarded envs: Walkers.\n  Guarded learners: Adam of actor and critic." in said
    monkeypatch.setenv("FAULT_EVERY", "1")
    assert python("train.py").returncode == 1
    guarded = nanguard("run", "train.py")
    assert weights(guarded) and "cut short" in summary(guarded)


def test_optuna_prunes_the_trials_that_diverge_and_list_tells_them_apart():
    names = {"MyEnv": lambda: gym.make("Pendulum-v1")}
    exec(snippets("docs/learner.md")[0], names)
    study = optuna.create_study(direction="maximize")
    for rate, bonus in ((0.9, 50.0), (3e-4, 0.001), (0.8, 40.0)):
        study.enqueue_trial({"learning_rate": rate, "ent_coef": bonus})
    study.optimize(names["objective"], n_trials=3)
    assert [trial.state.name for trial in study.trials] == ["PRUNED", "COMPLETE", "PRUNED"]
    assert "log_std" in study.trials[0].user_attrs["causes"][0]

    listed = " ".join(nanguard("list").stdout.split())
    assert "PPO (trial 0, learning_rate 0.9, ent_coef 50," in listed
    assert "PPO (trial 2, learning_rate 0.8, ent_coef 40," in listed
    shown = [json.loads(nanguard("show", "--json", file).stdout) for file in files()]
    assert any("Lower ent_coef (now 50.0)" in one["advice"] for one in shown)
