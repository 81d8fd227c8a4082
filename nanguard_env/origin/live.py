"""Naming the line of a fault that cannot be replayed, by tracing the steps that follow it."""

from collections.abc import Callable
from typing import Any

from ..errors import warn
from ..faults import Fault
from ..recovery import FaultEvent, messages
from . import Origin
from .schedule import Schedule

_GLANCES = [(1.0, 1)] * 10  # at the next step alone, for a fault that only goes on
_LONG_ENOUGH = 10  # steps, after which a longer trace would hardly show more


class LiveTrace:
    """In a batch of torch tensors, a fault that comes again starts a try."""

    def __init__(self, size: int, record: Callable[[Fault, Origin], str]) -> None:
        self.origins: dict[tuple[str, str], Origin] = {}  # by kind and field
        self.is_on, self._size, self._record = False, size, record
        self._tracer: Any = None
        self._tensors: dict[str, list[Any]] = {}
        self._first_seen: dict[tuple[str, str], int] = {}
        self._settled: set[tuple[str, str]] = set()
        self._tries, self._glances = Schedule(), Schedule(_GLANCES)
        self._traced, self._is_glance, self._is_torch = 0, False, False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tracer": None, "_tensors": {}, "is_on": False}

    def call(self, function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Call it under the tracer, while the try lasts."""
        self._tensors = {}
        self._tracer.allowance.calls -= 1
        if self._tracer.allowance.is_spent:
            self.is_on, self._tracer, self._traced = False, None, 0
            return function(*args, **kwargs)
        self._traced += 1
        self._tracer.forget_nodes()
        with self._tracer:
            return function(*args, **kwargs)

    def show(self, tensors: dict[str, list[Any]]) -> None:
        """Give it the latest call's torch tensors by field. Final observations come second."""
        self._tensors, self._is_torch = tensors if self.is_on else {}, True

    def hear(self, event: FaultEvent) -> None:
        """The listener."""
        for fault in event.faults if self._is_torch else ():
            key = fault.kind, fault.field
            if fault.kind in ("nan", "inf") and fault.side == "env" and key not in self._settled:
                is_new = fault.sub_env not in event.lasting
                if self._tensors.get(fault.field) and fault.sub_env is not None:
                    self._look(fault, is_new)
                has_come_before = (
                    self._first_seen.setdefault(key, event.total_steps) < event.total_steps
                )
                if has_come_before and key not in self._settled:
                    self._start(is_new)

    def _start(self, is_new: bool) -> None:
        from .torch.rows import RowTracer

        is_running = self.is_on and self._tracer.allowance.calls > 0
        schedule = self._tries if is_new else self._glances
        if not schedule or (is_running and not (is_new and self._is_glance)):
            return
        allowance = schedule.next_try()
        self._tracer = self._tracer or RowTracer(allowance, self._size)
        self._tracer.allowance, self.is_on, self._is_glance = allowance, True, not is_new

    def _look(self, fault: Fault, is_new: bool) -> None:
        from .torch.wording import origin_of, predates_trace

        source = self._tracer.source_in_row(self._tensors[fault.field], fault.sub_env)
        if source is None:
            return
        key = fault.kind, fault.field
        is_data = predates_trace(source)
        if not is_data or (is_new and self._traced > _LONG_ENOUGH):
            self._settled.add(key)
        if self._settled >= self._first_seen.keys():
            self._tracer.allowance.calls = 0
        if is_data and (not is_new or key in self.origins):
            return
        causes = [messages.MADE_OUTSIDE_TORCH] if is_data else []
        origin = self.origins[key] = origin_of(source, causes, fault.step, "env's step")
        what = str(fault)
        lines = [f"{what[0].upper()}{what[1:]}.", f"Origin: {origin}", self._record(fault, origin)]
        warn("\n".join(filter(None, lines)))
