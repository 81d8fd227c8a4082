"""Code can ask what the learner's guard has named, and its incidents tell learners apart."""

import json

import pytest
import torch
from stable_baselines3 import PPO

import nanguard_env as ng
from nanguard_env.cli.main import main
from nanguard_env.integrations.sb3 import NanGuardCallback
from nanguard_env.integrations.torch import guard_optimizer

from ..helpers import Scripted, incidents, said


def trial(**settings):
    callback = NanGuardCallback()
    assert callback.stats() == {"updates": 0, "skipped": 0, "causes": []}
    PPO("MlpPolicy", ng.guard(Scripted()), n_steps=64, seed=0, **settings).learn(64, callback)
    return callback.stats()


def test_the_callback_has_the_causes_of_a_trial_that_diverges_and_none_of_a_healthy_one():
    healthy, diverged = trial(n_epochs=2), trial(learning_rate=0.7, ent_coef=50)
    assert (healthy["causes"], healthy["updates"]) == ([], 2)
    assert diverged["causes"][0].startswith("The policy's log_std has reached")
    assert healthy.keys() == {"updates", "skipped", "causes", "grad_norm", "log_std"}


def test_a_traced_line_is_a_cause_once():
    weight = torch.nn.Parameter(torch.zeros(1))
    watch = guard_optimizer(optimizer := torch.optim.SGD([weight]))
    for _ in range(4):
        optimizer.zero_grad()
        (0 * weight).sqrt().sum().backward()
        optimizer.step()
    (cause,) = watch.stats()["causes"]
    assert "SqrtBackward0" in cause and "(0 * weight).sqrt()" in cause


def test_list_tells_the_learners_apart_and_show_keeps_the_advice(capsys):
    with said() as messages:
        for rate in (0.7, 0.7, 0.8):
            trial(learning_rate=rate, ent_coef=50)
    first, twin, other = (one.learner for one in incidents())
    assert twin == first | {"learner": first["learner"] + 1} and other["learning_rate"] == 0.8

    def printed(*words):
        assert main(list(map(str, words))) == 0
        return " ".join(capsys.readouterr().out.split())

    assert f"PPO (learner {other['learner']}, learning_rate 0.8, ent_coef 50," in printed("list")
    advice = "Lower ent_coef (now 50) or learning_rate (now 0.7), or pass max_log_std=2."
    assert advice in messages[0] and advice in printed("show", incidents()[0].path)
    assert json.loads(printed("list", "--json"))["incidents"][0]["learner"] == first


@pytest.mark.parametrize("has_private_file", [True, False])
def test_an_envs_incident_keeps_its_advice_too(has_private_file, monkeypatch, tmp_path):
    env = ng.guard(Scripted({1: {"reward": 1e12}}))
    env.reset()
    env.step(env.action_space.sample())
    if not has_private_file:
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    assert "If the env means it, pass max_magnitude={'reward':" in incidents()[0].advice
