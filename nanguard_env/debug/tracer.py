"""Receives each operation of the user's instrumented code, and labels the bad values it makes."""

import dataclasses
import operator
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import provenance
from .instrument import Instrumenter, Site, UserCode
from .provenance import BENIGN, HUGE, INF, NAN, Labels, Moment, Source, Traced, filled_with, lacking
from .values import is_number, is_pandas, is_transparent, numbers_in, show

_MATH_LIBRARIES = {"builtins", "cmath", "copy", "math", "numpy", "pandas", "scipy", "statistics"}
_ELEMENTWISE = {"clip", "astype", "copy", "round", "around", "nan_to_num", "abs", "pow", "float"}


class _Operand(NamedTuple):
    text: str
    value: Any
    snapshot: Any
    numbers: list[Traced]
    is_target: bool


@dataclasses.dataclass(eq=False)
class _Operation:
    site: int
    operands: list[_Operand] = dataclasses.field(default_factory=list)
    callee: Any = None


class Tracer:
    def __init__(self, user_code: UserCode, limit: float | None) -> None:
        """With a `limit` it follows finite values beyond that; without, NaN and infinity."""
        self.labels = Labels(limit)
        self.instrumenter = Instrumenter(self, user_code, limit or sys.float_info.max)
        self._user_code, self._sites = user_code, self.instrumenter.sites
        self._thread: int | None = None
        self._stack: list[_Operation] = []
        self._call = self._count = 0
        self.routine: dict[Site, float] = {}
        """How large each operation's result is in a healthy step, where that is beyond the limit."""
        self.learning_routine = False
        self.breakpoint: tuple[Moment, Callable[[types.FrameType], None]] | None = None

    def start(self, call: int) -> None:
        self._thread, self._stack = threading.get_ident(), []
        self._call, self._count = call, 0

    def stop(self) -> None:
        self._thread = None

    def unfinished(self, file: str, line: int) -> tuple[str | None, dict[str, str]]:
        """The innermost operation on that line that an exception cut short, and its inputs."""
        for operation in reversed(self._stack):
            site = self._sites[operation.site]
            if (site.file, site.line) == (file, line):
                return site.text, _shown(operation)
        return None, {}

    # The instrumented code calls the methods from here to `in_place`.

    def begin(self, site: int) -> _Operation | None:
        if self._thread != threading.get_ident():
            return None
        self._stack.append(_Operation(site))
        return self._stack[-1]

    def operand(self, site: int, text: str, value: Any, is_target: bool) -> Any:
        if operation := self._open(site):
            indexes = self._sites[site].kind in ("index", "attribute") or is_target
            self._take(operation, text, value, is_target, unpack=not indexes)
        return value

    def callee(self, site: int, function: Any) -> Any:
        if operation := self._open(site):
            operation.callee = function
        return function

    def yielded(self, text: str, value: Any) -> Any:
        if self._thread == threading.get_ident() and self._stack:  # the call that consumes it
            self._take(self._stack[-1], text, value, False, unpack=True)
        return value

    def unpacked(self, value: Any) -> Any:
        """Iterating over an array makes new numbers, which need its labels."""
        if self._thread != threading.get_ident() or type(value) is not np.ndarray:
            return value
        sources = self.labels.of(value).sources if is_number(value) and value.ndim else None
        if sources is None:
            return value
        items = list(value)
        for item, source in zip(items, sources, strict=True):
            self.labels.put(item, np.array(source, dtype=object))
        return items

    def finish(self, operation: _Operation | None, result: Any) -> Any:
        if operation is None or not self._close(operation):
            return result
        site = self._sites[operation.site]
        holder = operation.operands[0].value if operation.operands else None
        if site.kind == "constant" or (site.kind == "attribute" and _is_math(holder)):
            if type(result) is float:
                result = float(repr(result))  # `np.nan` is one object, wherever it is used
            self._label_constant(site, result)
        else:
            passes_on = site.kind in ("index", "attribute") or self._is_users(operation.callee)
            for _, number in numbers_in(result) if is_number(result) or not passes_on else ():
                self._label(operation, number)
            for changed in self._changed_in_place(operation, result):
                self._label(operation, changed)
        self._maybe_break()
        return result

    def stored(self, site: int) -> None:
        operation = self._open(site)
        if operation is None or not self._close(operation):
            return
        value, *targets = operation.operands
        for array, key in zip(targets[::2], targets[1::2], strict=False):
            if isinstance(array.value, np.ndarray) and is_number(array.value):
                after = self.labels.of(array.value)
                if after.sources is not None:
                    part = Traced(*(np.asarray(whole[key.value]) for whole in after))  # type: ignore[index]
                    how = "elementwise" if len(value.numbers) == 1 else "store"
                    sources = self._derive(operation, part, value.numbers, how)
                    after.sources[key.value] = sources if sources.shape else sources.item()
                    self.labels.put(array.value, after.sources)
        self._maybe_break()

    @staticmethod
    def in_place(name: str, left: Any, right: Any) -> Any:
        return getattr(operator, name)(left, right)

    def _open(self, site: int) -> _Operation | None:
        if self._thread != threading.get_ident():
            return None
        return next((one for one in reversed(self._stack) if one.site == site), None)

    def _close(self, operation: _Operation) -> bool:
        if operation not in self._stack:
            return False
        del self._stack[self._stack.index(operation) :]
        self._count += 1
        return True

    def _take(self, operation: _Operation, text: str, value: Any, target: bool, unpack: bool) -> None:
        table = getattr(value, "obj", None) if _is_pandas_indexer(value) else value
        numbers = numbers_in(table) if unpack or is_number(table) else ()
        traced = [] if target else [self.labels.of(number) for _, number in numbers]
        small = isinstance(value, np.ndarray) and value.size <= 10_000
        snapshot = value.copy() if small or type(value) is list else value
        operation.operands.append(_Operand(text, value, snapshot, traced, target))

    def _is_users(self, function: Any) -> bool:
        code = getattr(function, "__code__", None)
        return code is not None and code.co_filename in self._user_code

    def _changed_in_place(self, operation: _Operation, result: Any) -> list[np.ndarray]:
        """Arrays that a call such as `np.copyto` or `array.fill` has just made bad."""
        if operation.callee is None or self._is_users(operation.callee) or result is not None:
            return []
        return [one.value for one in operation.operands if isinstance(one.value, np.ndarray)][:1]

    def _label_constant(self, site: Site, number: Any) -> None:
        if is_number(number) and (traced := self.labels.of(number)).sources is not None:
            source = Source("constant", self._moment(site), value=float(traced.values.flat[0]))
            routine = self._is_routine(site, traced)
            self.labels.put(number, filled_with(BENIGN if routine else source, traced.values.shape))

    def _label(self, operation: _Operation, number: Any) -> None:
        result, site = self.labels.of(number), self._sites[operation.site]
        if result.sources is None:
            return
        overwritten = (
            isinstance(number, np.ndarray)
            and any(number is one.value for one in operation.operands)
            and not self._is_users(operation.callee)
        )
        if self._is_routine(site, result):
            sources = filled_with(BENIGN, result.values.shape)
        elif site.kind == "index" and (picked := _picked(operation, result)) is not None:
            sources = picked
        elif overwritten or lacking(result.badness, result.sources).any():
            inputs = [traced for one in operation.operands for traced in one.numbers]
            sources = self._derive(operation, result, inputs, _how(site, operation.callee))
            if not overwritten:
                sources = np.where(lacking(result.badness, result.sources), sources, result.sources)
        else:
            sources = result.sources
        self.labels.put(number, sources)
        if site.kind != "attribute" or not sources.shape:
            for source in set(sources[result.badness > 0].flat):
                if source is not None and source.holder is not None and source.read is None:
                    source.read = self._moment(site)

    def _derive(
        self, operation: _Operation, result: Traced, inputs: list[Traced], how: str
    ) -> np.ndarray:
        sources = filled_with(None, result.values.shape)
        for kind in (NAN, INF, HUGE):
            wanted = np.asarray(result.badness == kind)
            if not wanted.any():
                continue
            found = provenance.inherited(result, inputs, how, kind)
            if kind == HUGE:
                found = _without_amplified(found, result, inputs)
            sources[wanted] = found[wanted]
            fresh = lacking(wanted, sources)
            if fresh.any():
                source = self._new_source(operation, float(result.values[fresh].flat[0]))
                if kind == NAN and source.kind == "operation":
                    source.parent = provenance.inherited(result, inputs, how, INF)[fresh].flat[0]
                sources[fresh] = source
        return sources

    def _new_source(self, operation: _Operation, value: float) -> Source:
        site = self._sites[operation.site]
        inputs = [one.value for one in operation.operands if not one.is_target]
        computes = site.kind not in ("index", "attribute") and (
            operation.callee is None or _is_math(operation.callee)
        )
        if computes and all(map(is_transparent, inputs)):
            spelled = operation.callee is float and isinstance(inputs[0], str)  # float("inf")
            kind = "constant" if spelled and operation.operands[0].text[0] == "'" else "operation"
            return Source(kind, self._moment(site), _shown(operation), value)
        why = (
            f"It was first seen coming out of `{site.text}` at {site.file}:{site.line}, "
            "from compiled or library code that cannot be traced."
        )
        return Source("unknown", self._moment(site), _shown(operation), value, why=why)

    def _is_routine(self, site: Site, result: Traced) -> bool:
        """Whether a large value is one that healthy steps have too, such as a planet's mass."""
        if not (result.badness == HUGE).any():
            return False
        size = float(np.abs(result.values[result.badness == HUGE]).max())
        if self.learning_routine:
            self.routine[site] = max(size, self.routine.get(site, 0.0))
        return size <= 10 * self.routine.get(site, 0.0)

    def _moment(self, site: Site) -> Moment:
        return Moment(self._call, self._count, site)

    def _maybe_break(self) -> None:
        if self.breakpoint and self.breakpoint[0][:2] == (self._call, self._count):
            self.stop()
            self.breakpoint[1](sys._getframe(2))


def _is_math(thing: Any) -> bool:
    """Whether it is a module that only computes, or a function of one."""
    owner = getattr(thing, "__self__", None)
    if isinstance(thing, types.ModuleType):
        module = thing.__name__
    elif owner is not None and not isinstance(owner, types.ModuleType):
        module = (owner if isinstance(owner, type) else type(owner)).__module__
    elif callable(thing):
        module = "numpy" if isinstance(thing, np.ufunc) else getattr(thing, "__module__", "")
    else:
        return False
    return str(module).partition(".")[0] in _MATH_LIBRARIES


def _is_pandas_indexer(value: Any) -> bool:
    return type(value).__module__ == "pandas.core.indexing"


def _how(site: Site, callee: Any) -> str:
    name = getattr(callee, "__name__", "")
    is_ufunc = isinstance(callee, np.ufunc) and callee.signature is None
    if site.kind == "arithmetic" or is_ufunc or name in _ELEMENTWISE:
        return "elementwise"
    return "dot" if site.kind == "matmul" else name


def _picked(operation: _Operation, result: Traced) -> np.ndarray | None:
    """The sources of `table[key]`: the same key, applied to the table's sources."""
    table, key = operation.operands[:2]
    if len(table.numbers) != 1 or table.numbers[0].sources is None:
        return None
    sources: Any = table.numbers[0].sources
    frame = table.value.obj if _is_pandas_indexer(table.value) else table.value
    if is_pandas(frame):
        sources = type(frame)(sources, *frame.axes)
        sources = sources if frame is table.value else getattr(sources, table.value.name)
    picked = np.array(sources[key.value], dtype=object)
    return picked if picked.shape == result.values.shape else None


def _without_amplified(found: np.ndarray, result: Traced, inputs: list[Traced]) -> np.ndarray:
    """A large constant or stored value is not to blame for a product that is larger still."""
    largest = max((np.abs(one.values).max(initial=0.0) for one in inputs), default=0.0)
    passive = np.vectorize(lambda s: s is not None and s.kind in ("held", "constant"), [bool])
    blameless = np.equal(found, filled_with(BENIGN, ()))
    blameless |= passive(found) & (np.abs(result.values) > largest * 1.001)
    return np.where(blameless, None, found)  # type: ignore[call-overload]


def _shown(operation: _Operation) -> dict[str, str]:
    return {
        one.text: show(one.snapshot)
        for one in operation.operands
        if one.numbers and not one.text.lstrip("-").replace(".", "").isdigit()
    }
