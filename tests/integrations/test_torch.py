import copy
import warnings
from pathlib import Path

import pytest
import torch

import nanguard_env as ng
from nanguard_env.cli.main import main
from nanguard_env.integrations.torch import guard_optimizer

from ..buggy_envs import Small
from ..helpers import INF, NAN, Scripted, episode, files, incidents
from .learners import is_finite, spoil_gradient

OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, fused=True),
    "RMSprop": torch.optim.RMSprop,
    "SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, 0.9, weight_decay=0.1),
}


def learner(make=torch.optim.Adam):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Linear(4, 1))
    model.log_std = torch.nn.Parameter(torch.zeros(2))
    return model, make(model.parameters())


def train(model, optimizer, steps, entropy=0.0):
    for _ in range(steps):
        optimizer.zero_grad()
        (model(torch.ones(2)).square().sum() - entropy * model.log_std.sum()).backward()
        optimizer.step()
    return copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("value", "kind"), [(NAN, "nan"), (INF, "inf"), (1e30, "magnitude")])
def test_a_bad_gradient_changes_neither_weights_nor_state(name, value, kind):
    model, optimizer = learner(OPTIMIZERS[name])
    spoil_gradient(model[1].weight, [3], value)
    assert not is_finite(train(model, optimizer, 6))

    model, optimizer = learner(OPTIMIZERS[name])
    watch = guard_optimizer(optimizer, model)
    spoil_gradient(model[1].weight, [3], value)
    before = train(model, optimizer, 2)
    with pytest.warns(ng.NanGuardWarning, match=r"gradient of 1\.weight"):
        torch.testing.assert_close(train(model, optimizer, 1), before, rtol=0, atol=0)
    assert is_finite(train(model, optimizer, 3))
    assert (watch.stats()["skipped"], watch.stats()["updates"], incidents()[0].kind) == (1, 6, kind)


def test_a_large_model_is_screened_too():
    model = torch.nn.Linear(600, 600)
    optimizer = torch.optim.Adam(model.parameters())
    watch = guard_optimizer(optimizer, model)
    spoil_gradient(model.bias, [2], 1e25)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(600)).sum().backward()
        optimizer.step()
    assert (watch.stats()["skipped"], is_finite(optimizer.state_dict()["state"])) == (1, True)
    assert watch.stats()["grad_norm"] == pytest.approx((600 * 601) ** 0.5)


def test_healthy_training_is_bit_identical_and_quiet():
    model, optimizer = learner()
    guard_optimizer(optimizer, model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.testing.assert_close(
            train(model, optimizer, 50), train(*learner(), 50), rtol=0, atol=0
        )
    assert files() == []


def test_one_read_from_the_device_per_step():
    model, optimizer = learner(OPTIMIZERS["SGD"])
    guard_optimizer(optimizer, model)
    reads = []

    class Count(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "tolist", "__bool__", "__float__", "cpu", "numpy"):
                reads.append(function)
            return function(*args, **kwargs or {})

    model(torch.ones(2)).sum().backward()
    with Count():
        optimizer.step()
    assert len(reads) == 1


@pytest.mark.parametrize("bad_passes", [range(5, 999), [n for n in range(999) if n % 4]])
def test_repeated_skips_raise_with_a_verdict_while_the_weights_are_finite(bad_passes):
    env = ng.guard(Scripted())
    episode(env)
    model, optimizer = learner()
    guard_optimizer(optimizer, model, env=env)
    spoil_gradient(model[0].bias, bad_passes)
    with pytest.raises(ng.NanGuardError, match="env's output was finite for all 10 steps"):
        train(model, optimizer, 100)
    assert is_finite([model.state_dict(), optimizer.state_dict()])


def test_a_rising_log_std_warns_and_is_saved_for_list_show_and_report(capsys):
    model, optimizer = learner(lambda parameters: torch.optim.Adam(parameters, lr=0.1))
    guard_optimizer(optimizer, model)
    with pytest.warns(ng.NanGuardWarning, match="log_std rose from 0 to 5") as caught:
        train(model, optimizer, 100, entropy=1)
    (incident,) = incidents()
    assert (len(caught), incident.field) == (1, "log_std")
    assert incident.history["log_std"][[0, -1]] == pytest.approx([0, 5], abs=0.11)
    assert [main(a) for a in (["list"], ["show", str(incident.path)], ["report"])] == [0, 0, 0]
    assert "grad_norm" in capsys.readouterr().out
    assert "data:image/png" in Path("nanguard_report.html").read_text(encoding="utf-8")
    assert ng.replay(incident.path).outcome == "impossible"


def test_max_log_std_holds():
    model, optimizer = learner(lambda parameters: torch.optim.Adam(parameters, lr=0.1))
    guard_optimizer(optimizer, model, max_log_std=2)
    assert train(model, optimizer, 100, entropy=1)[0]["log_std"].tolist() == [2, 2]
    with pytest.raises(ValueError, match="log_std"):
        guard_optimizer(optimizer, max_log_std=2)


def test_closures_sparse_gradients_and_remove():
    model = torch.nn.Embedding(4, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(list(model.parameters()))
    watch = guard_optimizer(optimizer)

    def closure():
        optimizer.zero_grad()
        (model(torch.tensor([1])).sum() * NAN).backward()

    optimizer.step(closure)
    assert is_finite(model.state_dict())
    watch.remove()
    optimizer.step(closure)
    assert not is_finite(model.state_dict())


def test_replay_follows_a_nan_through_tensors():
    class Attention(Small):
        def start(self):
            self.logits = torch.ones(2)

        def act(self, action):
            return 0.0

        def observe(self):
            masked = self.logits.masked_fill(self.logits < self.t, -torch.inf)
            return torch.softmax(masked, 0).numpy()

    (finding,) = ng.check(Attention, max_steps=100).findings
    assert finding.origin.operation == "torch.softmax(masked, 0)"
