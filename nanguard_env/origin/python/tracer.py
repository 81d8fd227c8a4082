"""Follows each bad element through the operations that instrumented code reports."""

import contextlib
import dataclasses
import functools
import math
import operator
import sys
import threading
import time
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ...user_code import UserCode
from .. import OriginKind
from ..source import GROWN, HUGE, INF, NAN, OVERFLOWING, Moment, Site, Source
from . import callees, moves, provenance, shared
from .instrument import Instrumenter
from .labels import BENIGN, Labels, Traced, filled_with, lacking
from .numbers import CONTAINERS, is_number, is_pandas, is_transparent, numbers_in, table_behind
from .operation import SMALL, Operand, Operation

_LOOK_ONLY = len, isinstance, hasattr, type
_IMMUTABLE = {int, float, bool, str, slice, type(None), types.ModuleType, np.float64, np.float32}
_WRITTEN = Source("unknown")


class Tracer:
    """Receives each operation of the user's instrumented code, and labels the bad values."""

    def __init__(self, user_code: UserCode, limit: float) -> None:
        """It follows NaN, infinity, and finite values beyond the `limit`."""
        # A state that diverges has grown for a while when its square, say, passes the limit.
        self.limit, lower = limit, min(limit, GROWN) if limit < OVERFLOWING else limit
        self.labels = Labels(lower)
        self.instrumenter = Instrumenter(self, user_code, lower)
        self.user_code = user_code
        self._thread: int | None = None
        self._stack: list[Operation] = []
        self._call, self._count, self._deadline = 0, 0, math.inf
        self.sizes: dict[Site, float] = {}
        """The size of each result of the latest call that was beyond the limit; otherwise 0."""
        self.routine: dict[Site, float] = {}
        """Those that healthy steps have too, such as a planet's mass."""
        self.breakpoint: tuple[Moment, Callable[[types.FrameType], None]] | None = None

    def __reduce__(self) -> tuple[type, tuple[UserCode, float]]:
        """cloudpickle takes it along with a twin's code. A new one lets every call go by."""
        return Tracer, (UserCode(), self.limit)

    @contextlib.contextmanager
    def tracing(self, call: int, seconds: float = math.inf) -> Iterator[None]:
        """After the `seconds`, it forgets all, and lets the rest of the call go by."""
        self._thread, self._stack, self.sizes = threading.get_ident(), [], {}
        self._call, self._count, self._deadline = call, 0, time.monotonic() + seconds
        try:
            yield
        finally:
            self._thread = None

    def unfinished(self, file: str, line: int) -> tuple[str | None, dict[str, str]]:
        """The innermost operation on that line that an exception cut short, and its inputs."""
        for operation in reversed(self._stack):
            if (operation.site.file, operation.site.line) == (file, line):
                return operation.site.text, operation.shown()
        return None, {}

    # The instrumented code calls the methods from here to `in_place`.

    def begin(self, site: Site) -> Operation | None:
        if self._thread != threading.get_ident():
            return None
        if time.monotonic() > self._deadline:
            self._thread, self._stack = None, []
            self.labels.clear()
            return None
        self._stack.append(Operation(site))
        return self._stack[-1]

    def operand(self, site: Site, text: str, value: Any, role: str) -> Any:
        if operation := self._open(site):
            is_target = site.kind == "store" and role == "out"
            indexes = is_target or site.kind in ("index", "attribute")
            self._take(operation, text, value, role, unpack=not indexes)
        return value

    def callee(self, site: Site, function: Any) -> Any:
        if operation := self._open(site):
            operation.callee = function
            with self.paused():
                self.instrumenter.meet(function)
        return function

    def made(self, function: types.FunctionType) -> types.FunctionType:
        self.instrumenter.made(function)
        return function

    def named(self, site: Site, value: Any) -> Any:
        if shared.is_non_finite(value) and self._thread == threading.get_ident():
            with self.paused():
                self._label_named(site, value)
        return value

    def returned(self, value: Any) -> Any:
        """A library, such as a solver, passes on the first bad value that a callback gives it."""
        caller = self._stack[-1] if self._thread == threading.get_ident() and self._stack else None
        if caller is None or caller.callee is None or self.instrumenter.reports(caller.callee):
            return value
        if caller.returned is None:
            with self.paused():
                numbers = [self.labels.of(number) for _, number in numbers_in(value)]
                caller.returned = next((one for one in numbers if one.has_source), None)
        return value

    def released(self, value: Any) -> Any:
        """NumPy refuses to resize an array that anybody else holds."""
        if type(value) is np.ndarray:
            self.labels.forget(value)
        return value

    def yielded(self, text: str, value: Any) -> Any:
        if self._thread == threading.get_ident() and self._stack:  # the call that consumes it
            self._take(self._stack[-1], text, value, "", unpack=True)
        return value

    def unpacked(self, value: Any) -> Any:
        """Iterating over an array makes new numbers, which need its labels."""
        if self._thread != threading.get_ident() or type(value) is not np.ndarray:
            return value
        sources = self.labels.of(value).sources if is_number(value) and value.ndim else None
        return value if sources is None else map(self._labelled, value, sources)

    def finish(self, operation: Operation | None, result: Any) -> Any:
        if operation is None or not self._close(operation):
            return result
        if type(result) in (bool, str) or _is_plain(result, self.labels.limit):
            self.sizes.setdefault(operation.site, 0.0)
        elif _is_large(result) and is_pandas(result) and operation.site.kind == "index":
            self.labels.defer(result, functools.partial(self._label, operation))
        elif not _is_kept_table(operation, result):
            with self.paused():
                result = self._finished(operation, result)
        self._maybe_break()
        return result

    def stored(self, site: Site) -> None:
        operation = self._open(site)
        if operation is None or not self._close(operation):
            return
        with self.paused():
            value, *targets = operation.operands
            for container, key in zip(targets[::2], targets[1::2], strict=False):
                if _is_mutable(table := table_behind(container.value)):
                    sources = self._after_store(operation, container, key.value, value)
                    self.labels.put(table, sources)
        self._maybe_break()

    @staticmethod
    def in_place(name: str, left: Any, right: Any) -> Any:
        return getattr(operator, name)(left, right)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For a look at values. That can run the user's code, such as a `__getattr__`."""
        thread, self._thread = self._thread, None
        try:
            with np.errstate(all="ignore"):  # the env may run with float errors set to raise
                yield
        except Exception:  # a value can be of any kind, and the run matters more
            self.labels.clear()  # since some of them may be stale now
        finally:
            self._thread = thread

    def _labelled(self, item: Any, sources: Any) -> Any:
        self.labels.put(item, np.array(sources, dtype=object))
        return item

    def _finished(self, operation: Operation, result: Any) -> Any:
        site = operation.site
        holder = operation.operands[0].value if operation.operands else None
        if site.kind == "constant" or (site.kind == "attribute" and callees.is_math(holder)):
            if type(result) is float and not self.instrumenter.compares_by_identity:
                result = float(repr(result))  # `np.nan` is one object, wherever it is used
            self._label_constant(site, result)
        elif site.kind == "attribute" and shared.is_of_class(result, holder, site):
            self._label_named(site, result)
        else:
            is_traced = self.instrumenter.reports(operation.callee)
            passes_on = is_traced or site.kind in ("index", "attribute")
            for _, number in numbers_in(result) if is_number(result) or not passes_on else ():
                self._label(operation, number)
            if result is None and not passes_on and site.kind == "call":
                self._label_writes(operation)
        return result

    def _open(self, site: Site) -> Operation | None:
        if self._thread != threading.get_ident():
            return None
        return next((one for one in reversed(self._stack) if one.site is site), None)

    def _close(self, operation: Operation) -> bool:
        if operation not in self._stack:
            return False
        del self._stack[self._stack.index(operation) :]
        self._count += 1
        return True

    def _take(self, operation: Operation, text: str, value: Any, role: str, unpack: bool) -> None:
        operand = Operand(text, value, role, self.labels, unpack)
        operation.operands.append(operand)
        if type(value) in _IMMUTABLE:
            return
        with self.paused():
            self.instrumenter.meet(value)
            if not self._can_wait(operation, operand):
                operand.freeze()

    def _can_wait(self, operation: Operation, operand: Operand) -> bool:
        """Whether the operation leaves its numbers as they are. It may be a large table or list."""
        site, callee = operation.site, operation.callee
        if site.kind in ("index", "attribute") or any(callee is one for one in _LOOK_ONLY):
            return True
        is_owner = site.kind == "call" and site.text.startswith(f"{operand.text}.")
        is_container = type(operand.value) in CONTAINERS
        return (is_owner and is_container) or self.instrumenter.reports(callee)

    def _after_store(
        self, operation: Operation, container: Operand, key: Any, value: Operand
    ) -> np.ndarray | None:
        """The sources of a table after `table[key] = value`: the same store, on its sources."""
        after, (before,) = self.labels.of(table_behind(container.value)), container.numbers
        if after.sources is None:
            return None
        old = before.every_source().copy()
        table, keyed = provenance.stand_in(container.value, container.snapshot, old)
        keyed[provenance.plain_key(key)] = _WRITTEN
        sources = np.array(table, dtype=object)
        if sources.shape != after.values.shape:
            return None
        written = sources == filled_with(_WRITTEN, ())
        sources[written] = None
        if after.badness[written].any():
            part = Traced(after.values[written], after.badness[written], None)
            moved = moves.through_store(container, key, value, written, part)
            inputs, how = ([moved], "elementwise") if moved else (value.numbers, "moving")
            sources[written] = self._derive(operation, part, inputs, how)
        return np.where(sources == sources, sources, filled_with(None, ()))  # pandas pads with NaN

    def _label_writes(self, operation: Operation) -> None:
        """A call that returns nothing, such as `np.copyto`, is there to change an argument."""
        if callees.is_math(operation.callee):
            changed = operation.targets or operation.arguments[:1]
            for one in changed if operation.callee is not print else ():
                if _is_mutable(one.value):
                    self._label(operation, one.value)
            return
        for one in operation.arguments:  # as an engine does, and perhaps over a placeholder
            if _is_mutable(one.value) and (now := self.labels.of(one.value)).sources is not None:
                is_stale = np.vectorize(lambda s: s is not None and s.kind == "constant", [bool])
                written = is_stale(now.sources) | lacking(now.badness, now.sources)
                unknown = filled_with(self._new_source(operation, np.nan), ())
                self.labels.put(one.value, np.where(written, unknown, now.sources))

    def _label_constant(self, site: Site, number: Any) -> None:
        if is_number(number) and (traced := self.labels.of(number)).sources is not None:
            source = Source("constant", self._moment(site), value=float(traced.values.flat[0]))
            earlier = traced.sources.flat[0]
            if earlier is not None and self.instrumenter.compares_by_identity:  # so it is no copy
                source = provenance.merged([earlier, source], all_flow=False) or source
            routine = self._is_routine(site, traced)
            self.labels.put(number, filled_with(BENIGN if routine else source, traced.values.shape))

    def _label_named(self, site: Site, number: float) -> None:
        constant = Source("constant", self._moment(site), value=float(number))
        source = shared.after_naming(self.labels.of(number).sources.item(), constant)
        self.labels.put(number, filled_with(source, ()))

    def _label(self, operation: Operation, number: Any) -> None:
        result, site = self.labels.of(number), operation.site
        is_operand = any(number is one.value for one in operation.operands)
        is_traced = self.instrumenter.reports(operation.callee)
        overwritten = _is_mutable(number) and is_operand and not is_traced
        overwritten |= not is_traced and shared.is_librarys_own(number, operation)
        if result.sources is None:
            self.sizes.setdefault(site, 0.0)
            if overwritten:
                self.labels.put(number, None)
            return
        if self._is_routine(site, result):
            sources = filled_with(BENIGN, result.values.shape)
        elif site.kind == "index" and (picked := _picked(operation, result)) is not None:
            sources = picked
            if (unseen := lacking(result.badness, picked)).any():
                sources = np.where(
                    unseen, filled_with(self._new_source(operation, np.nan), ()), picked
                )
        elif overwritten or lacking(result.badness, result.sources).any():
            inputs, how = self._flow(operation, result)
            sources = self._derive(operation, result, inputs, how)
            if overwritten and how == "elementwise" and operation.where is not None:
                sources = np.where(operation.where, sources, result.sources)
            if not overwritten:
                sources = np.where(lacking(result.badness, result.sources), sources, result.sources)
        else:
            sources = result.sources
        if site.kind in ("index", "attribute") and not sources.shape:
            sources = filled_with(shared.after_reading(sources.item(), site), ())
        self.labels.put(number, sources)
        if (site.kind != "attribute" and not _is_large(number)) or not sources.shape:
            for source in set(sources[result.badness > 0].flat):
                if source is not None and source.holder is not None and source.read is None:
                    source.read = self._moment(site)

    def _flow(self, operation: Operation, result: Traced) -> tuple[list[Traced], str]:
        """What the result may be made from, and how, in the terms of `provenance.inherited`."""
        site, moved = operation.site, None
        how = callees.how(site, operation.callee, [one.value for one in operation.inputs])
        if site.kind == "attribute":
            name = site.text.rpartition(".")[2]
            moved = moves.through_attribute(operation.operands[0], name, result)
        elif how == "moving":
            moved = moves.through_call(operation, result)
        if moved:
            return [moved], "elementwise"
        state = numbers_in(callees.state_of(operation.callee))
        arrays = [self.labels.of(n) for _, n in state if np.size(n) > 1]  # not its settings
        returned = [operation.returned] if operation.returned else []
        return operation.flowing(how) + arrays + returned, how

    def _derive(
        self, operation: Operation, result: Traced, inputs: list[Traced], how: str
    ) -> np.ndarray:
        sources = filled_with(None, result.values.shape)
        for kind in (NAN, INF, HUGE):
            wanted = np.asarray(result.badness == kind)
            if not wanted.any():
                continue
            found = provenance.inherited(result, inputs, how, kind)
            if kind == HUGE:
                found = provenance.without_amplified(found, result, inputs, how, self.limit)
            sources[wanted] = found[wanted]
            fresh = lacking(wanted, sources)
            if fresh.any():
                element = fresh if how in ("elementwise", "selecting") else None
                source = self._new_source(operation, float(result.values[fresh].flat[0]), element)
                if source.kind == "operation":
                    source.parent = provenance.parent(result, inputs, how, fresh, self._call)
                sources[fresh] = source
        return sources

    def _new_source(
        self, operation: Operation, value: float, element: np.ndarray | None = None
    ) -> Source:
        site = operation.site
        if callees.is_loader(operation.callee):
            return Source("data", self._moment(site), value=value)
        inputs, shown = [one.value for one in operation.inputs], operation.shown(element)
        if operation.callee is not None and inputs and operation.inputs[0] is operation.operands[0]:
            owner = getattr(operation.callee, "__self__", None)
            is_method = site.text.startswith(f"{operation.operands[0].text}.")
            only_holds = is_method and inputs[0] is not owner
            if callees.is_scipy_object(inputs[0]) or (only_holds and not is_number(inputs[0])):
                inputs = inputs[1:]  # the `self` of `self.function(x)` is no input
        is_math = operation.callee is None or callees.is_math(operation.callee)
        are_readable = all(is_transparent(one) and not np.ma.is_masked(one) for one in inputs)
        if is_math and are_readable and site.kind not in ("index", "attribute"):
            spelled = operation.callee is float and isinstance(inputs[0], str)  # float("inf")
            is_literal = spelled and operation.operands[0].text[0] == "'"
            kind: OriginKind = "constant" if is_literal else "operation"
            return Source(kind, self._moment(site), shown, value)
        why = (
            "It came out of code that cannot be traced, such as a physics engine, and was first "
            f"seen in `{site.text}` at {site}."
        )
        return Source("unknown", self._moment(site), shown, value, why=why)

    def _is_routine(self, site: Site, result: Traced) -> bool:
        """Whether a large value is one that healthy steps have too, such as a planet's mass."""
        if result.badness.max() != HUGE:
            return False
        size = float(np.abs(result.values).max())
        self.sizes[site] = max(size, self.sizes.get(site, 0.0))
        return size <= 10 * self.routine.get(site, 0.0)

    def _moment(self, site: Site) -> Moment:
        lines = self.user_code.site_lines(traceback.walk_stack(sys._getframe()))  # noqa: SLF001
        return Moment(self._call, self._count, dataclasses.replace(site, callers=tuple(lines[1:])))

    def _maybe_break(self) -> None:
        if self.breakpoint and self.breakpoint[0][:2] == (self._call, self._count):
            self._thread = None
            self.breakpoint[1](sys._getframe(2))  # noqa: SLF001


def _picked(operation: Operation, result: Traced) -> np.ndarray | None:
    """The sources of `table[key]`: the same key, applied to the table's sources."""
    table, key = operation.operands[:2]
    if len(table.numbers) != 1 or table.numbers[0].sources is None:
        return None
    _, sources = provenance.stand_in(table.value, table.snapshot, table.numbers[0].sources)
    picked = np.array(sources[provenance.plain_key(key.value)], dtype=object)
    return picked if picked.shape == result.values.shape else None


def _is_plain(result: Any, limit: float) -> bool:
    """Whether it is one healthy number, as most results are."""
    return isinstance(result, float | int) and -limit <= result <= limit


def _is_large(result: Any) -> bool:
    return (type(result) is np.ndarray or is_pandas(result)) and result.size > SMALL // 10


def _is_kept_table(operation: Operation, result: Any) -> bool:
    """For `self.prices`. Its labels are its own already, or its elements get some when read."""
    is_attribute = _is_large(result) and operation.site.kind == "attribute"
    return is_attribute and not is_number(table_behind(operation.operands[0].value))


def _is_mutable(value: Any) -> bool:
    return is_number(value) and not isinstance(value, float | int | complex | np.generic)
