"""The insides of torch that we rely on."""

from types import FrameType
from typing import Any

import torch
from torch._utils import _flatten_dense_tensors
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

DispatchMode = TorchDispatchMode
current_mode = _get_current_dispatch_mode  # the innermost of this thread
copy_all = torch._foreach_copy_  # into each tensor of a list, in one call
flattened = _flatten_dense_tensors  # one copy of a list of tensors
norms = torch._foreach_norm  # of each tensor in a list, in one call
next_node_number = torch.autograd._get_sequence_nr
running_node = torch._C._current_autograd_node  # of the backward pass


def number_of(node: Any) -> int:
    """What `next_node_number` gave just before the node's operation ran."""
    is_made_after = node.name().endswith("CopySlices")  # its operation's own node
    return node._sequence_nr() - is_made_after


def is_in_backward() -> bool:
    """Whether this thread is within a backward pass."""
    return running_node() is not None or torch._C._current_graph_task_id() != -1


def starts_backward(frame: FrameType) -> bool:
    """Whether it is the last Python frame before autograd's engine."""
    return frame.f_code.co_name == "_engine_run_backward"


def is_symbolic() -> bool:
    """Whether tensors have no values, as in `torch.export`."""
    return torch._guards.active_fake_mode() is not None


def written_arguments(operation: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that it writes to."""
    aliased = ((at, one) for at, one in enumerate(operation._schema.arguments) if one.alias_info)
    return [(at, one.name) for at, one in aliased if one.alias_info.is_write]


def uncompiled(model: torch.nn.Module) -> object:
    """The module that was given to `torch.compile`, or else the model itself."""
    return getattr(model, "_orig_mod", model)


def uncompiled_name(name: str) -> str:
    """A parameter's or buffer's name, as it was before `torch.compile`."""
    return name.replace("_orig_mod.", "")
