"""A run that dies of bad numbers gets one verdict, whatever wrote them."""

import gc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from torch import nn
from torch.distributions import Categorical, Normal

import nanguard_env as ng
from nanguard_env.death.verdict import look, message
from nanguard_env.integrations.sb3 import NanGuardCallback
from nanguard_env.integrations.torch import guard_optimizer

from ..helpers import files, incidents, nanguard, python, said
from .failures import Target
from .test_causes import told


def verdict_on(run):
    with pytest.raises((ValueError, RuntimeError)) as raised:
        run()
    text = message(look(raised.value))
    assert look(raised.value) is None  # it is given once
    return text


def test_a_step_size_of_nan_that_is_no_optimizers():
    def natural_gradient():
        env, net = ng.guard("Pendulum-v1"), nn.Linear(3, 1)
        observation, _ = env.reset()
        for curvature in torch.tensor([1.0, -1.0, 1.0]):
            mean = net(torch.as_tensor(observation))
            observation, *_ = env.step(Normal(mean, 1.0).sample().numpy())
            size = torch.sqrt(0.02 / curvature)
            net.weight.data += size

    text = verdict_on(natural_gradient)
    assert text.startswith("The parameter weight is not finite.")
    assert "size = torch.sqrt(0.02 / curvature)" in text and "finite for all 2 steps" in text


def test_a_forward_pass_is_run_again_and_leaves_no_mark():
    class Centred(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(2)

        def forward(self, x):
            scores = self.norm(x) + torch.tensor([0.0, -torch.inf])
            return nn.functional.dropout(scores - scores.mean(-1, keepdim=True))

    net = Centred()

    def sample():
        batch = torch.ones(4, 2)
        Categorical(logits=net(batch))

    with pytest.raises(ValueError) as raised:
        sample()
    state = torch.get_rng_state()
    text = message(look(raised.value))
    assert "scores - scores.mean" in text and "input and weights were finite" in text
    assert net.norm.num_batches_tracked == 1 and torch.equal(state, torch.get_rng_state())


def test_a_policy_in_numpy():
    def sample():
        weights = np.array([np.inf, 1.0])
        chances = weights / weights.sum()
        np.random.default_rng(0).choice(2, p=chances)

    assert "chances = weights / weights.sum()" in verdict_on(sample)


def test_a_nan_that_is_only_logged_is_no_suspect():
    def sample():
        env, net = ng.guard("CartPole-v1"), nn.Linear(4, 2)
        average = float("nan")
        print(average)
        scores = net(torch.as_tensor(env.reset()[0])) - torch.inf
        Categorical(logits=scores)

    assert "average" not in verdict_on(sample)


def test_of_two_envs_the_verdict_is_on_the_one_in_use():
    def evaluate():
        env, net = ng.guard("Pendulum-v1"), nn.Linear(3, 1)
        bare = gym.make("Pendulum-v1")
        exam = gym.wrappers.TransformObservation(bare, lambda value: value * np.nan, None)
        env.reset()
        observation, _ = exam.reset(seed=1)
        Normal(net(torch.as_tensor(observation)), 1.0)

    text = verdict_on(evaluate)
    assert "an env that has no guard" in text and "was finite" not in text


class DivergedError(Exception):
    pass


@pytest.mark.parametrize("is_spoilt", [False, True])
@pytest.mark.parametrize("kind", [DivergedError, torch.linalg.LinAlgError])
def test_an_error_that_may_be_of_bad_numbers_gets_one_if_there_are_any(kind, is_spoilt):
    def update(net):
        raise kind("it needs a finite matrix" if kind is DivergedError else "not definite")

    net = nn.Linear(2, 1)
    net.bias.data *= torch.nan if is_spoilt else 1
    with pytest.raises(kind) as raised:
        update(net)
    death = look(raised.value)
    assert (death and death.weights) == ("The parameter bias is not finite." if is_spoilt else None)


def test_any_other_error_gets_none():
    assert look(ValueError("the shapes differ")) is None and look(KeyError("nan")) is None


def test_a_normaliser_in_the_evaluation_env():
    env, exam = (gym.wrappers.NormalizeObservation(ng.guard("Pendulum-v1")) for _ in range(2))
    exam.obs_rms.var[:], exam.update_running_mean = [1.0, -0.4, 1.0], False
    callbacks = [NanGuardCallback(), EvalCallback(exam, eval_freq=5, verbose=0)]
    text = told(PPO("MlpPolicy", env, n_steps=64).learn, 64, callbacks)
    assert "NaN in observation[1]" in text.splitlines()[0]
    assert "by NormalizeObservation, whose variance is negative" in text


def updates(loss_of, count=6):
    net = nn.Linear(2, 3)
    optimizer = torch.optim.Adam(net.parameters())
    watch = guard_optimizer(optimizer, net)
    for update in range(count):
        optimizer.zero_grad()
        loss_of(net, update).backward()
        optimizer.step()
    watch.remove()


def test_a_nan_that_numpy_makes_for_the_loss_gets_its_line_beside_a_masked_one():
    def loss_of(net, update):
        counts = np.array([0.0, 1.0, 2.0])
        shares = np.where(counts > 0, counts / counts, 0.0)
        returns = np.arange(3.0) * (update % 5 != 0)
        advantages = (returns - returns.mean()) / returns.std()
        return (net(torch.ones(2)) * torch.as_tensor(advantages + shares)).sum()

    before = np.geterr(), np.geterrcall()
    assert "advantages = (returns - returns.mean())" in told(updates, loss_of)
    assert (np.geterr(), np.geterrcall()) == before


def test_a_guard_that_is_collected_leaves_numpys_settings_to_the_next_float_error():
    """A collection can come while Python sets a context variable, and a second setting crashes."""
    with np.errstate(all="warn", call=None), said():
        net = nn.Linear(2, 1)
        guard_optimizer(optimizer := torch.optim.SGD(net.parameters()), net)
        net(torch.ones(2)).mul(torch.nan).backward()
        optimizer.step()
        del net, optimizer
        gc.collect()
        assert np.geterr()["divide"] == "log"
        with pytest.warns(RuntimeWarning, match="divide by zero"):
            np.ones(1) / 0
        assert (np.geterr()["divide"], np.geterrcall()) == ("warn", None)


def test_a_loss_that_underflows_on_a_huge_input_names_that_input():
    text = told(updates, lambda net, _: net(torch.tensor([[1.0, 5e4]])).softmax(-1).log().sum(), 2)
    assert "Element 1 of the network's input reaches 5e+04" in text


def test_an_optimizer_within_an_object_of_the_trainers():
    class Holding:
        def __init__(self, *optimizers):
            vars(self).update({f"_optim{at}": one for at, one in enumerate(optimizers)})

    net = nn.Linear(2, 1)
    watch = guard_optimizer(Holding(optimizer := torch.optim.SGD(net.parameters())), net)
    net(torch.ones(2)).backward()
    optimizer.step()
    assert watch.stats()["updates"] == 1
    with pytest.raises(TypeError, match="Holding, which holds 2"):
        guard_optimizer(Holding(optimizer, optimizer))


def test_the_incident_of_a_log_std_shows_no_gradient_of_nan():
    model = PPO("MlpPolicy", ng.guard(Target()), n_steps=64, learning_rate=0.5, ent_coef=50, seed=0)
    model.n_epochs = 14
    with said():
        model.learn(64, NanGuardCallback())
    (incident,) = incidents()
    assert incident.field == "log_std" and np.isfinite(incident.history["grad_norm"]).all()
    assert incident.history["log_std"][-1] >= 5


DYING = """
import torch, nanguard_env as ng
from nanguard_env.integrations.torch import guard_optimizer

env, net = ng.guard("Pendulum-v1"), torch.nn.Linear(3, 1)
optimizer = torch.optim.Adam(net.parameters())
watch = guard_optimizer(optimizer, net, env=env)
observation = torch.as_tensor(env.reset()[0])
net.bias.data /= 0
torch.distributions.Normal(net(observation) * 0, 1.0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("has_learners_guard", [False, True])
def test_a_script_ends_with_the_verdict(has_learners_guard):
    Path("train.py").write_text(DYING if has_learners_guard else DYING.replace("watch =", "#"))
    result = python("train.py")
    traceback, _, verdict = result.stderr.partition("nanguard_env: ")
    assert result.returncode == 1 and "Expected parameter loc" in traceback
    assert verdict.startswith("The parameter bias is not finite.")
    assert ("guard_optimizer (torch)" in verdict) != has_learners_guard


NOTEBOOK = """
import sys
from IPython.core.interactiveshell import InteractiveShell

for cell in open(sys.argv[1]).read().split("# %%"):
    InteractiveShell.instance().run_cell(cell, store_history=True)
"""
CELLS = """
import gymnasium as gym, numpy as np, nanguard_env as ng

class Tank(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.zeros(1, np.float32), np.sqrt(self.t % 3 - 1), False, False, {}
# %%
env = ng.guard(Tank())
env.reset()
for _ in range(6):
    env.step(env.action_space.sample())
# %%
ng.check(Tank, max_steps=50)
# %%
chances = np.zeros(2) / 0
np.random.choice(2, p=chances)
"""


@pytest.mark.slow
def test_a_notebook_gets_the_line_a_readable_result_and_the_verdict(monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(Path("ipython").absolute()))
    Path("cells.txt").write_text(CELLS)
    result = python("-c", NOTEBOOK, "cells.txt")
    assert "Origin: `np.sqrt(self.t % 3 - 1)` gave nan at step 6." in result.stderr
    assert "\nRecommended: ng.guard(" in result.stdout and "Finding(" not in result.stdout
    assert "chances = np.zeros(2) / 0\nThe run died of bad numbers." in result.stderr
    assert ["np.sqrt" in nanguard("show", path).stdout for path in files()] == [True] * 3
