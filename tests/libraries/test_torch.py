"""Each inside of torch that we use. If an upgrade breaks one, mend libraries/torch.py."""

import sys
import traceback

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from nanguard_env.libraries import torch as insides

from ..replay.shield.test_shield import assert_it_is_patched_on_import_and_put_back


class Listening(insides.DispatchMode):
    def __init__(self):
        super().__init__()
        self.heard = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.heard.append(func)
        return func(*args, **(kwargs or {}))


def test_a_mode_hears_operations_and_is_current():
    ones = torch.ones(2)
    with Listening() as mode:
        assert insides.current_mode() is mode
        ones.exp()
    assert (mode.heard, insides.current_mode()) == ([torch.ops.aten.exp.default], None)


def test_many_tensors_are_read_at_once():
    tensors = [torch.tensor([[3.0, -4.0]]), torch.tensor([1.0])]
    insides.copy_all([(whole := torch.zeros(3))[:2].view(1, 2), whole[2:]], tensors)
    assert whole.tolist() == insides.flattened(tensors).tolist() == [3, -4, 1]
    assert [norm.item() for norm in insides.norms(tensors)] == [5, 1]
    assert [norm.item() for norm in insides.norms(tensors, float("inf"))] == [4, 1]


def test_a_node_has_the_number_that_was_next_before_its_operation():
    values = torch.ones(2, requires_grad=True) * 2
    number = insides.next_node_number()
    assert insides.number_of(values.exp().grad_fn) == number
    part = values[:1]
    number = insides.next_node_number()
    part.sqrt_()
    assert insides.number_of(values.grad_fn) == number


def test_a_backward_pass_shows_its_node_and_where_it_began():
    found = []

    def look(_):
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        began = any(map(insides.starts_backward, frames))
        found.append((insides.running_node().name(), insides.is_in_backward(), began))

    result = torch.ones((), requires_grad=True).exp()
    result.register_hook(look)
    result.backward()
    assert found == [("ExpBackward0", True, True)]
    assert (insides.running_node(), insides.is_in_backward()) == (None, False)


def test_fake_tensors_are_symbolic():
    with FakeTensorMode():
        assert insides.is_symbolic()
    assert not insides.is_symbolic()


def test_an_operation_says_what_it_writes_to():
    add = torch.ops.aten.add
    operations = add.Tensor, torch.ops.aten.add_.Tensor, add.out
    assert list(map(insides.written_arguments, operations)) == [[], [(0, "self")], [(3, "out")]]


def test_a_compiled_model_keeps_its_module_and_its_names():
    model = torch.nn.Linear(1, 1)
    compiled = torch.compile(model, backend="eager")
    assert insides.uncompiled(compiled) is insides.uncompiled(model) is model
    names = [insides.uncompiled_name(name) for name, _ in compiled.named_parameters()]
    assert names == ["weight", "bias"]


@pytest.mark.slow
def test_the_shield_finds_the_writer_of_torch_save():
    assert_it_is_patched_on_import_and_put_back("torch.serialization._open_zipfile_writer")
