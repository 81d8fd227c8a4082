import copy
import math
import warnings
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import nanguard_env as ng
from nanguard_env.cli.main import main
from nanguard_env.integrations.torch import guard_optimizer
from nanguard_env.learner.gradients import is_bad

from ..buggy_envs import Small
from ..helpers import INF, NAN, Scripted, episode, files, incidents, said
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
        warnings.simplefilter("error", ng.NanGuardWarning)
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


def test_a_compiled_model_keeps_its_names():
    model, optimizer = learner()
    compiled = torch.compile(model, backend="eager")
    guard_optimizer(optimizer, compiled)
    spoil_gradient(model[1].weight, [2])
    assert is_finite(train(compiled, optimizer, 3))
    assert (incidents()[0].env_name, incidents()[0].field) == ("Sequential", "gradient.1.weight")


@pytest.mark.parametrize(
    ("make", "size", "skipped"),
    [
        (lambda weights: torch.optim.SGD(weights, 1e-6), 60_000, 0),
        (lambda weights: torch.optim.SGD(weights, 1e-6), INF, 1),
        (lambda weights: torch.optim.Adam(weights, eps=1e-4), 5000, 0),
        (lambda weights: torch.optim.Adam(weights, eps=1e-4), 10_000, 1),
        (lambda weights: torch.optim.Adamax(weights, eps=1e-4), 10_000, 0),
        (lambda weights: torch.optim.Adagrad(weights, eps=1e-4), 300, 1),
    ],
)
def test_a_half_gradient_is_skipped_only_if_it_would_do_harm(make, size, skipped):
    def is_finite_after_a_step(guard):
        weight = torch.zeros(4, dtype=torch.float16, requires_grad=True)
        optimizer = make([weight])
        watch = guard and guard(optimizer)
        weight.grad = torch.full_like(weight, size)
        optimizer.step()
        return is_finite([weight, optimizer.state_dict()["state"]]), watch

    finite, watch = is_finite_after_a_step(guard_optimizer)
    assert (finite, watch.stats()["skipped"]) == (True, skipped)
    assert is_finite_after_a_step(None)[0] == (not skipped)


def fitted_by_lbfgs(search, bad_call, guard):
    torch.manual_seed(0)
    model, inputs, calls = torch.nn.Linear(3, 1), torch.randn(8, 3), []
    optimizer = torch.optim.LBFGS(model.parameters(), line_search_fn=search)
    guard(optimizer, model)

    def closure():
        calls.append(None)
        optimizer.zero_grad()
        loss = (model(inputs * (NAN if len(calls) == bad_call else 1)) - 1).square().mean()
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(4)][-1]


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
@pytest.mark.parametrize("bad_call", [1, 2, 3])
def test_lbfgs_goes_on_to_its_minimum(search, bad_call):
    if search is None:  # a line search gets over some of them
        assert math.isnan(fitted_by_lbfgs(search, bad_call, lambda *_: None))
    with pytest.warns(ng.NanGuardWarning, match="gradient of weight is NaN"):
        assert fitted_by_lbfgs(search, bad_call, guard_optimizer) < 1e-6


def train_scaled(model, optimizer, steps, unscales=False, backoff=0.5, floor=0.0):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**32, backoff_factor=backoff)
    for _ in range(steps):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.ones(2)).float().square().sum()
        scaler.scale(loss).backward()
        if unscales:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if scaler.get_scale() < floor:
            scaler.update(floor)
    assert scaler.get_scale() < 2.0**20  # it has overflowed more than max_skips times in a row
    return model.state_dict()


@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("name", ["Adam", "fused AdamW"])
def test_a_scalers_overflows_are_normal_until_they_never_end(name, unscales):
    model, optimizer = learner(OPTIMIZERS[name])
    watch = guard_optimizer(optimizer, model)
    bare = train_scaled(*learner(OPTIMIZERS[name]), 60, unscales)
    with said() as messages:
        guarded = train_scaled(model, optimizer, 60, unscales)
    torch.testing.assert_close(guarded, bare, rtol=0, atol=0)
    assert (messages, watch.stats()["skipped"], watch.stats()["updates"]) == ([], 0, 60)
    assert watch.stats()["grad_norm"] < 100

    spoil_gradient(model[1].weight, range(999))
    with pytest.raises(ng.NanGuardError, match=r"is NaN.*scaler's scale down to"):
        train_scaled(model, optimizer, 70, unscales)
    watch.remove()
    assert is_finite(train_scaled(model, optimizer, 60, unscales))  # and it learns nothing


def test_a_scaler_is_judged_by_its_scale():
    def guarded(bad_passes):
        model, optimizer = learner()
        guard_optimizer(optimizer, model)
        spoil_gradient(model[1].weight, bad_passes)
        return model, optimizer

    with said() as messages:
        train_scaled(*guarded([]), 200, backoff=0.9)
    assert messages == []
    with pytest.warns(ng.NanGuardWarning, match="scaler's scale down to 3.1e-05"):
        train_scaled(*guarded(range(0, 999, 3)), 200)
    with pytest.raises(ng.NanGuardError, match="scaler's scale down to 1,"):
        train_scaled(*guarded(range(999)), 200, floor=1.0)


@pytest.mark.slow
def test_a_compiled_step_skips_too():
    model, optimizer = learner()
    watch = guard_optimizer(optimizer, model)
    (model(torch.ones(2)) * NAN).sum().backward()
    torch.compile(lambda: optimizer.step(), backend="eager")()
    assert (watch.stats()["skipped"], is_finite(model.state_dict()), len(files())) == (1, True, 1)


class NoDoubles(torch.overrides.TorchFunctionMode):
    """As on Apple's GPU: a tensor has no float64 until it has been brought to the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            if function is torch.Tensor.cpu or any(hasattr(one, "on_cpu") for one in args):
                result = result.clone()
                result.on_cpu = True
            elif result.dtype == torch.float64:
                raise TypeError("no float64")
        return result


def test_a_bad_gradient_is_skipped_on_a_device_with_no_float64():
    model, optimizer = learner(OPTIMIZERS["SGD"])
    watch = guard_optimizer(optimizer, model)
    spoil_gradient(model[1].weight, [2], NAN)
    with NoDoubles():
        state = train(model, optimizer, 2)
    watch.remove()
    assert is_finite(state) and watch.stats()["skipped"] == 1


@pytest.mark.parametrize("strict", [False, True])
def test_a_policy_exports_while_the_trace_of_a_skipped_update_is_on(strict):
    model, optimizer = learner()
    watch = guard_optimizer(optimizer, model)
    spoil_gradient(model[1].weight, [2], NAN)
    train(model, optimizer, 4)
    try:
        assert watch._learner.diagnosis.hunt.tracer is not None
        exported = torch.export.export(model, (torch.ones(2),), strict=strict)
    finally:
        watch.remove()
    assert exported.module()(torch.ones(2)) == model(torch.ones(2))


def test_an_optimizer_for_a_cuda_graph_is_refused():
    with pytest.raises(TypeError, match="train without the graph"):
        guard_optimizer(torch.optim.Adam(torch.nn.Linear(1, 1).parameters(), capturable=True))


def test_so_is_the_capture_of_any_other_before_anything_is_read(monkeypatch):
    class Captured(torch.Tensor):
        is_cuda = True

        def item(self):
            raise AssertionError("A read would spoil the capture.")

    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    weight = torch.nn.Parameter(torch.ones(2))
    guard_optimizer(optimizer := torch.optim.SGD([weight], 0.1))
    weight.grad = torch.ones(2).as_subclass(Captured)
    with pytest.raises(ng.NanGuardError, match=r"being captured.*guard only the env"):
        optimizer.step()


@pytest.mark.parametrize("create_graph", [False, True])
def test_the_norm_follows_whichever_gradients_there_are(create_graph):
    first, second = (torch.nn.Parameter(torch.ones(size)) for size in (1, 2))
    watch = guard_optimizer(optimizer := torch.optim.SGD([first, second], 0.0))
    for used, norm in [([first], 2), ([second], 8**0.5), ([first, second], 12**0.5)] * 4:
        optimizer.zero_grad()
        torch.cat(used).square().sum().backward(create_graph=create_graph)
        optimizer.step()
        assert watch.stats()["grad_norm"] == pytest.approx(norm)
    rooms = filter(None, watch._learner._squares._rooms.values())
    assert not any(view.requires_grad for _, views in rooms for view in views)


@given(
    st.lists(st.floats(width=32) | st.floats(5e17, 2e18), min_size=2, max_size=2),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
    st.sampled_from([1, 40_000, 210_000]),  # each size has a sum of its own
)
def test_the_sum_of_squares_skips_what_the_careful_look_skips(values, dtype, size):
    parameters = [torch.nn.Parameter(torch.zeros(count, dtype=dtype)) for count in (size, 2)]
    optimizer = torch.optim.SGD(parameters, 0.0)
    watch = guard_optimizer(optimizer, record_dir=None)
    for last in ([1.0, 1.0], values):  # the first step also reviews the model
        for parameter, value in zip(parameters, last, strict=True):
            parameter.grad = torch.zeros_like(parameter)
            parameter.grad[-1] = torch.tensor(value)
        with said():
            optimizer.step()
    assert watch.stats()["skipped"] == any(is_bad(one.grad, optimizer, None) for one in parameters)
    watch.remove()
