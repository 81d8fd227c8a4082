"""One operation of the user's code: what it read, what it wrote to, and how to show that."""

import dataclasses
import functools
from collections import deque
from typing import Any

import numpy as np

from ...values import is_torch
from ..source import Site, Source
from . import callees
from .labels import Labels, Traced, filled_with
from .numbers import is_number, is_pandas, numbers_in, show, table_behind

SMALL = 10_000  # elements, which are cheap to copy
_SHOWN_WHOLE = 12
_HIDDEN = Source("unknown", why="It came out of a masked array, which hides some of its elements.")


@dataclasses.dataclass(eq=False)
class Operand:
    """One input or target. It is looked at when that is first needed, or else at `freeze`."""

    text: str
    value: Any
    role: str  # the keyword that it was passed by, "out" or "unpacked" in a store, or ""
    labels: Labels
    unpacks: bool  # the numbers within a list or a dict count

    @functools.cached_property
    def numbers(self) -> list[Traced]:
        table = table_behind(self.value)
        found = numbers_in(table) if self.unpacks or is_number(table) else ()
        return [self.labels.of(number) for _, number in found]

    @functools.cached_property
    def snapshot(self) -> Any:
        value, table = self.value, table_behind(self.value)
        if is_pandas(table):
            return table.copy(deep=table.size <= SMALL)
        if is_torch(table):
            return self.numbers[0].values
        is_small = isinstance(value, np.ndarray) and value.size <= SMALL
        return value.copy() if is_small or type(value) is list else value

    def freeze(self) -> None:
        """Look now, before an operation that may change it."""
        _ = self.numbers, self.snapshot


@dataclasses.dataclass(eq=False)
class Operation:
    """An operation that has begun."""

    site: Site
    operands: list[Operand] = dataclasses.field(default_factory=list)
    callee: Any = None
    returned: Traced | None = None  # to an untraced callee, by a function of the user's

    @property
    def arguments(self) -> list[Operand]:
        """The operands, less the `np` of `np.sum(x)` and the like."""
        return [one for one in self.operands if not callees.is_namespace(one.value)]

    @property
    def targets(self) -> list[Operand]:
        """What it overwrites without reading."""
        unnamed = [one for one in self.arguments if not one.role]
        named = [one for one in self.operands if one.role in ("out", "dst")]
        return named or unnamed[callees.outputs(self.callee)]

    @property
    def inputs(self) -> list[Operand]:
        """What its result may be made from."""
        others = {id(one) for one in self.targets}
        return [one for one in self.arguments if id(one) not in others and one.role != "where"]

    @property
    def where(self) -> np.ndarray | None:
        """The elements that a `where=` lets it touch, if it has one."""
        given = (one.value for one in self.operands if one.role == "where")
        return next((np.asarray(mask, bool) for mask in given), None)

    def flowing(self, how: str) -> list[Traced]:
        """The numbers of the inputs, in which an element that is left out counts as healthy."""
        numbers, where = [], self.where
        by_position = how in ("elementwise", "selecting", "where")
        for one in self.inputs:
            for traced in _as_one_array(one) if by_position else one.numbers:
                if traced.sources is not None and how not in ("elementwise", "moving"):
                    if where is not None and is_number(one.value) and traced.values.ndim:
                        traced = _without(traced, ~np.broadcast_to(where, traced.values.shape))
                    elif where is not None and len(one.numbers) > 1:  # a list
                        traced = traced._replace(sources=filled_with(None, traced.values.shape))
                    if np.ma.isMaskedArray(one.value):
                        traced = _behind_mask(traced, np.ma.getmaskarray(one.value), how)
                numbers.append(traced)
        return numbers

    def shown(self, element: np.ndarray | None = None) -> dict[str, str]:
        """The inputs by their text. Of a large one, what went into the first true `element`."""
        shown = {}
        for one in self.inputs:
            is_empty = isinstance(one.value, list) and not one.value
            if (one.numbers or is_empty) and not one.text.lstrip("-").replace(".", "").isdigit():
                shown.update(_shown(one, element))
        return {text: value for text, value in shown.items() if text != value}


def _as_one_array(one: Operand) -> list[Traced]:
    """The numbers of a list, each in the place that NumPy gives it."""
    if is_number(one.value) or len(one.numbers) < 2:
        return one.numbers
    columns = zip(*((t.values, t.badness, t.every_source()) for t in one.numbers), strict=True)
    try:
        shape = np.shape(one.snapshot)
        return [Traced(*(np.concatenate(column, None).reshape(shape) for column in columns))]
    except (ValueError, TypeError, RuntimeError):  # it is no array, so their places are unknown
        return [t._replace(sources=filled_with(None, t.values.shape)) for t in one.numbers]


def _without(traced: Traced, left_out: np.ndarray) -> Traced:
    return traced._replace(badness=np.where(left_out, np.uint8(0), traced.badness))


def _behind_mask(traced: Traced, mask: np.ndarray, how: str) -> Traced:
    if how in callees.OBEY_MASKS:
        return _without(traced, mask)
    return traced._replace(sources=np.where(mask, filled_with(_HIDDEN, ()), traced.sources))


def _has_only_numbers(value: Any) -> bool:
    """Text, which may be a secret, is never shown."""
    if isinstance(value, list | tuple | deque):
        return all(map(_has_only_numbers, value))
    return value is None or (is_number(value) and not is_pandas(value))


def _shown(one: Operand, element: np.ndarray | None) -> dict[str, str]:
    parts = [traced.values for traced in one.numbers]
    if sum(part.size for part in parts) <= _SHOWN_WHOLE or len({p.shape for p in parts}) > 1:
        is_plain = is_number(table_behind(one.value)) or _has_only_numbers(one.snapshot)
        return {one.text: show(one.snapshot if is_plain else [part.tolist() for part in parts])}
    values = parts[0] if is_number(one.value) or len(parts) == 1 else np.stack(parts)
    name = one.text if one.text.replace(".", "_").isidentifier() else f"({one.text})"
    if element is not None and element.ndim >= values.ndim:
        at = np.argwhere(element)[0][element.ndim - values.ndim :]
        at = np.where(np.equal(values.shape, 1), 0, at)  # along those axes it was broadcast
        if (at < values.shape).all():
            return {f"{name}{at.tolist()}": show(values[tuple(at)])}
    low, high = (np.unravel_index(f(values), values.shape) for f in (np.argmin, np.argmax))
    ends = [f"{show(values[at])} at {[int(n) for n in at]}" for at in (low, high)]
    what = f"with {ends[0]}" if np.isnan(values[low]) else f"from {ends[0]} to {ends[1]}"
    return {one.text: f"{values.size:,} values, {what}"}
