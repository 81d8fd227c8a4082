"""Follows elements that are only moved, by moving them again with a code for each bad one."""

import sys
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from ...values import is_torch
from .labels import UNTRACED, Traced, filled_with
from .numbers import as_floats, is_number, is_pandas, numbers_in
from .operation import Operand, Operation
from .provenance import plain_key, stand_in

_CODES_IN_HALF_PRECISION = 256


class Codes:
    """Numbers the bad elements of some operands, from 1."""

    def __init__(self, operands: list[Operand]) -> None:
        self._sources, self._badness = [filled_with(None, (1,))], [np.zeros(1, np.uint8)]
        self._coded: dict[int, np.ndarray] = {}
        self._count = 0
        for one in operands:
            for (_, number), traced in zip(numbers_in(one.value), one.numbers, strict=False):
                if traced.sources is not None:
                    self._coded[id(number)] = self._add(traced)

    def follow(self, move: Callable[[], Any], result: Traced) -> Traced | None:
        """The inputs as they lie in the result. `move` repeats the operation on coded values."""
        try:
            moved = move()
            codes = as_floats(moved)
        except Exception:
            return None
        is_blurred = getattr(moved, "itemsize", 8) < 4 and self._count > _CODES_IN_HALF_PRECISION
        if is_blurred or codes.shape != result.values.shape:
            return None
        is_bad = result.badness > 0
        if not np.allclose(codes[~is_bad], result.values[~is_bad], rtol=1e-2, atol=1e-6):
            return None
        # What is bad in spite of the codes has been made here, as by a cast that overflows.
        codes = np.where(is_bad & np.isfinite(codes), codes, 0)
        if not np.isin(codes, np.arange(self._count + 1)).all():
            return None
        at = codes.astype(np.intp)
        badness, sources = (np.concatenate(one)[at, ...] for one in (self._badness, self._sources))
        return Traced(result.values, badness, sources)

    def within(self, value: Any) -> Any:
        """A copy that has the codes in place of the bad elements."""
        if isinstance(value, dict):
            return {key: self.within(item) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return (tuple if isinstance(value, tuple) else list)(map(self.within, value))
        if (coded := self._coded.get(id(value))) is None:
            return value
        if is_pandas(value):
            return type(value)(coded, *value.axes)
        if is_torch(value):
            return sys.modules["torch"].from_numpy(coded).to(value.device)
        return coded if isinstance(value, np.ndarray) else coded[()]

    def _add(self, traced: Traced) -> np.ndarray:
        is_bad, coded = traced.badness > 0, traced.values.copy(order="K")
        first, self._count = self._count + 1, self._count + int(is_bad.sum())
        coded[is_bad] = np.arange(first, self._count + 1)
        self._sources.append(np.array([one or UNTRACED for one in traced.sources[is_bad]]))
        self._badness.append(traced.badness[is_bad])
        return coded


def through_call(operation: Operation, result: Traced) -> Traced | None:
    """For a function or method that changes nothing, and only moves elements."""
    inputs, callee = operation.inputs, operation.callee
    if any(isinstance(one.value, str) and one.value in ("A", "K") for one in inputs):
        return None  # that order depends on the memory, which a copy lays out anew
    codes = Codes(inputs)

    def move() -> Any:
        unnamed = [codes.within(one.value) for one in inputs if not one.role]
        named = {one.role: codes.within(one.value) for one in inputs if one.role}
        if is_number(getattr(callee, "__self__", None)):
            return getattr(unnamed[0], callee.__name__)(*unnamed[1:], **named)
        return callee(*unnamed, **named)

    return codes.follow(move, result)


def through_attribute(holder: Operand, name: str, result: Traced) -> Traced | None:
    """For such as `table.values`."""
    if not is_number(holder.value):
        return None
    codes = Codes([holder])
    return codes.follow(lambda: getattr(codes.within(holder.value), name), result)


def through_store(
    container: Operand, key: Any, value: Operand, written: np.ndarray, result: Traced
) -> Traced | None:
    """For `container[key] = value`. The result is the elements that were `written`."""
    if value.role == "unpacked":
        return None
    codes = Codes([value])

    def move() -> Any:
        table, keyed = stand_in(container.value, container.snapshot, np.zeros(written.shape))
        keyed[plain_key(key)] = plain_key(codes.within(value.value))
        return np.array(table, dtype=np.float64)[written]

    return codes.follow(move, result)
