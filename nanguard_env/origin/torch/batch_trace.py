"""The torch tracer, on a batch of tensors that is running."""

import math
from collections.abc import Callable
from typing import Any

from ...faults import Fault, Inspection
from .. import Origin, unknown
from ..schedule import Allowance
from .rows import RowTracer
from .wording import origin_of, predates_trace, root_of

_LONG_ENOUGH = 10  # steps, after which a longer trace would hardly show more
_OUTSIDE_TORCH = (
    "It came out of code that torch does not see, such as a physics engine, unless it is older "
    "than the trace. This line is only the first to read it."
)
_UNSEEN = "No operation of torch's made it or read it, so it may have come out of an engine."


class BatchTrace:
    """For a batch of this `size`."""

    def __init__(self, size: int, limit: float) -> None:
        self._tracer, self.limit = RowTracer(Allowance(), size, limit), limit
        self.tensors: dict[str, list[Any]] = {}  # the latest call's by field; final ones second
        self._clocks: set[int] = set()

    def call(self, function: Callable[[], Any], clock: int, seconds: float) -> Any:
        self.tensors, self._tracer.allowance = {}, Allowance(seconds)
        self._clocks.add(clock)
        self._tracer.growth.call = clock
        self._tracer.forget_nodes()
        with self._tracer:
            return function()

    def origin(self, fault: Fault, found: Inspection, is_new: bool) -> Origin | None:
        is_late = is_new and len(self._clocks) > _LONG_ENOUGH
        tensors = self.tensors.get(fault.field, [])
        if (source := self._tracer.source_in_row(tensors, fault.sub_env or 0)) is None:
            return unknown(_UNSEEN, fault.step) if is_late else None
        root = root_of(source, has_masks=False)
        is_early = math.isfinite(root.value) and len(self._clocks) < 2  # to show a state growing
        if is_early or (predates_trace(root) and not is_late):
            return None
        causes = [_OUTSIDE_TORCH] if root.kind == "data" else []
        return origin_of(source, causes, fault.step, in_env=True)
