"""Labels each bad tensor with the torch operation, and the line, that first made it bad."""

import contextlib
import dataclasses
import functools
import inspect
import itertools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ...libraries.torch import (
    DispatchMode,
    is_symbolic,
    next_node_number,
    number_of,
    running_node,
    starts_backward,
    written_arguments,
)
from ...user_code import PACKAGE, file_of, is_library, own_lines
from ..schedule import Allowance
from ..source import GROWN, HUGE, INF, NAN, NOWHERE, Moment, Site, Source

MAX_NORM = 1e18  # Adam keeps the square of a gradient in float32, which overflows from 1.8e19
FROM_OUTSIDE = "lift_fresh"  # the operation that takes in an array or a Python number
_TORCH = os.path.dirname(torch.__file__) + os.sep
_UNINITIALISED = ("empty", "new_empty", "resize", "set_")
_LAYER_INPUT = {"addmm": 1, "mm": 0}  # which argument that is
_EXPONENTIALS, _SATURATING = ("exp", "_softmax", "sigmoid", "tanh", "softplus"), 9
_NUMBERS = itertools.count()  # which put the operations in order


class Tracer(DispatchMode):
    """Once its allowance is spent, it only passes operations on, and calls `when_over`."""

    supports_higher_order_operators = True

    def __init__(
        self,
        allowance: Allowance,
        when_over: Callable[[], object] = lambda: None,
        limit: float = MAX_NORM,
    ) -> None:
        super().__init__()
        self.allowance, self._when_over, self.limit = allowance, when_over, limit
        self.latest: Source | None = None  # that of the latest result with a NaN
        self.largest_input = 0.0, 0  # to a linear layer from outside the graph, and its element
        self.has_saturated = False  # an exponential has had an input that it cannot tell from inf
        self._sources: Any = weakref.WeakKeyDictionary()  # by storage, then by level
        self._sites: dict[int, Site | None] = {}  # by autograd node
        self.forget_nodes()

    def __enter__(self) -> "Tracer":
        self._uncompiled = contextlib.ExitStack()
        self._uncompiled.enter_context(uncompiled())
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._uncompiled.close()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or torch would never again compile a function that it has met under this mode."""
        return True

    def level_of(self, value: float) -> int:
        """NAN, INF, HUGE or 0."""
        return level_of(value, self.limit)

    def forget_nodes(self) -> None:
        """Call this between updates."""
        self._sites = {next_node_number() - 1: None}

    def source_of(self, tensors: Iterable[Tensor]) -> Source | None:
        """The earliest source of the worst values in these."""
        known = [(self.level_of(_worst(one)), self._known(one)) for one in floats_in(list(tensors))]
        found = [(-level, by_level[level]) for level, by_level in known if level in by_level]
        return min(found, key=lambda pair: (pair[0], pair[1].order()))[1] if found else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, began = kwargs or {}, time.perf_counter()
        if self.allowance.is_spent:
            self._when_over()
            return func(*args, **kwargs)
        if is_symbolic():  # a look would enter the graph
            return func(*args, **kwargs)
        written = self._safely(self._before, func, args, kwargs)
        result = func(*args, **kwargs)
        if written is not None:
            self._safely(self._after, func, [*args, *kwargs.values()], written, result)
        self.allowance.seconds -= time.perf_counter() - began
        return result

    def _safely(self, look: Callable[..., Any], *arguments: object) -> Any:
        try:
            return look(*arguments)
        except Exception:  # a tensor can be of any kind, and the run matters more
            return None

    def _before(self, func: Any, args: Any, kwargs: Any) -> list[tuple[Tensor, Tensor]] | None:
        """The tensors that it will write to, each with a copy. None if it needs no look."""
        # Autograd has just made this operation's node, if it needs one.
        if (number := next_node_number() - 1) not in self._sites:
            self._sites[number] = here()
        name, writes = _signature(func)
        if name in _LAYER_INPUT and torch.is_grad_enabled():
            self._note_input(args[_LAYER_INPUT[name]])
        if name in _EXPONENTIALS and not self.has_saturated:
            self.has_saturated = bool((args[0].nan_to_num(0, 0, 0).abs() > _SATURATING).any())
        if writes is None:
            return None
        written = [args[at] if at < len(args) else kwargs.get(key) for at, key in writes]
        return [(one, one.clone()) for one in floats_in(written)]

    def _after(self, func: Any, arguments: list, written: list, result: object) -> None:
        before = {id(one): copy for one, copy in written}
        for output in {id(t): t for t in floats_in([result, [t for t, _ in written]])}.values():
            worst = _worst(output)
            if self.level_of(worst):
                is_huge = (output.abs() > self.limit) & output.isfinite()
                masks = {HUGE: is_huge, INF: output.isinf(), NAN: output.isnan()}
                sources = {
                    level: self._derive(func, arguments, before, output, mask)
                    for level, mask in masks.items()
                    if mask.any()
                }
                # The rest of the storage may still hold what it held.
                self._sources[output.untyped_storage()] = self._known(output) | sources
                self.latest = sources.get(NAN, self.latest)
                self._labelled(func, arguments, before, output, masks)
            if GROWN < abs(worst) < math.inf:
                self._grown(func, arguments, before, output, worst)

    def _grown(self, func: Any, arguments: list, before: dict, output: Tensor, size: float) -> None:
        """For a tracer that follows large outputs."""

    def _labelled(
        self, func: Any, arguments: list, before: dict, output: Tensor, masks: dict
    ) -> None:
        """For a tracer that keeps more of a bad output. The masks are by level."""

    def _derive(
        self, func: Any, arguments: list, before: dict[int, Tensor], output: Tensor, mask: Tensor
    ) -> Source:
        """The source of the output's elements under the mask, which are all of one level."""
        made = self._made(func, output[mask][0].item())
        level = self.level_of(made.value)
        if made.site.text == FROM_OUTSIDE:
            return dataclasses.replace(made, kind="constant" if output.numel() == 1 else "data")
        sources = []
        for one in floats_in(arguments):
            values = before.get(id(one), one)
            is_aligned = torch.Tag.pointwise in func.tags and values.device == output.device
            values = values.broadcast_to(output.shape)[mask] if is_aligned else values
            worst = _worst(values)
            made.operands.append(values[0].item() if is_aligned else worst)
            if own := self.level_of(worst):
                known, shared = self._known(one), min(own, level)
                untraced = dataclasses.replace(made, kind="data", value=worst, operands=[])
                sources.append((shared, known.get(shared, known.get(own, untraced))))
        if any(isinstance(one, float) and self.level_of(one) == level for one in arguments):
            made.kind = "constant"
        if not sources or (made.kind == "constant" and level not in dict(sources)):
            return made
        own, made.parent = min(sources, key=lambda pair: (-pair[0], pair[1].order()))
        return made.parent if own == level or _is_clipping() else made

    def _made(self, func: Any, value: float) -> Source:
        name, node, site = _signature(func)[0], running_node(), here()
        if site is None and node is not None:
            site = self._sites.get(number_of(node))
        moment = Moment(0, next(_NUMBERS), dataclasses.replace(site or NOWHERE, text=name))
        return Source("operation", moment, value=value, node="" if node is None else node.name())

    def _known(self, tensor: Tensor) -> dict[int, Source]:
        return self._sources.get(tensor.untyped_storage(), {})

    def _note_input(self, batch: Tensor) -> None:
        if not batch.requires_grad:
            size, element = batch.abs().amax(dim=0).max(dim=0)
            self.largest_input = max(self.largest_input, (size.item(), int(element)))


def uncompiled() -> contextlib.AbstractContextManager[Any]:
    """Compiled kernels would hide their operations. The setting is as old as torch 2.6."""
    stance: Any = getattr(torch.compiler, "set_stance", contextlib.nullcontext)
    return stance("force_eager")


def level_of(value: float, limit: float = MAX_NORM) -> int:
    """NAN, INF, HUGE or 0."""
    return NAN if math.isnan(value) else INF if math.isinf(value) else int(abs(value) > limit)


def _worst(tensor: Tensor) -> float:
    low, high = (side.item() for side in tensor.detach().aminmax())
    return low if -low > high else high


def floats_in(value: object) -> list[Tensor]:
    """The plain tensors of floats in it."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in floats_in(part)]
    if type(value) not in (Tensor, torch.nn.Parameter) or not isinstance(value, Tensor):
        return []
    is_plain = value.is_floating_point() and value.layout == torch.strided and not value.is_meta
    return [value] if is_plain and value.numel() else []


@functools.cache
def _signature(func: Any) -> tuple[str, list[tuple[int, str]] | None]:
    """Its name, and the arguments that it writes to. None if it makes no new values."""
    name = func.overloadpacket.__name__
    if name.startswith(_UNINITIALISED) or (func.is_view and name != FROM_OUTSIDE):
        return name, None
    return name, written_arguments(func)


def here() -> Site | None:
    """The nearest line that is not torch's, and the class of the module that is running."""
    frames = list(_frames())
    lines = own_lines(((frame, frame.f_lineno) for frame in frames), _is_above_torch)
    forwards = (frame.f_locals for frame in frames if frame.f_code.co_name == "forward")
    module = next((type(own["self"]).__name__ for own in forwards if "self" in own), "")
    callers = tuple(line for line in lines[1:] if not is_library(line[0]))
    return Site("call", *lines[0], "", module, callers) if lines else None


def _is_above_torch(file: str) -> bool:
    return not file.startswith((_TORCH, PACKAGE, "<frozen"))


def _is_clipping() -> bool:
    return any(file_of(frame).endswith("clip_grad.py") for frame in _frames())


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and not starts_backward(frame):  # its caller only says `backward()`
        yield frame
        frame = frame.f_back
