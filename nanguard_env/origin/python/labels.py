"""Which source each bad element has."""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ...values import is_torch
from ..source import INF, NAN, Source
from .numbers import as_floats

_MAX_BUFFER = 100_000  # elements. A larger array is taken for data, which nothing writes over
BENIGN = Source("benign")
UNTRACED = Source("unknown", why="The trace lost track of it.")


class Traced(NamedTuple):
    """A number or array, as it was when an operation took it."""

    values: np.ndarray
    badness: np.ndarray
    sources: Any
    """None if no element is bad; or an array, with None where nobody saw one being made."""

    @property
    def has_source(self) -> bool:
        """Whether a NaN or an infinity in it was seen being made."""
        sources = self.every_source()[self.badness >= INF]
        return any(one is not None and one.made for one in sources)

    def every_source(self) -> np.ndarray:
        return filled_with(None, self.values.shape) if self.sources is None else self.sources


class Labels:
    """Sources by the identity of a number, or of an array's memory, which its views share."""

    def __init__(self, limit: float) -> None:
        """A finite value is bad if it is beyond the `limit`."""
        self.limit = limit
        self._known: dict[int, tuple[Any, np.ndarray]] = {}
        self._deferred: dict[int, tuple[object, Callable[[Any], None]]] = {}

    def defer(self, table: Any, label: Callable[[Any], None]) -> None:
        """Have `label` put a table's sources only once somebody asks for them."""
        key, deferred = id(table), self._deferred
        deferred[key] = weakref.ref(table, lambda _: deferred.pop(key, None)), label

    def badness_of(self, number: Any) -> np.ndarray:
        """For each element: NAN, INF, HUGE or 0."""
        values = as_floats(number)
        badness = np.asarray(~(np.abs(values) <= self.limit), np.uint8)  # HUGE is 1
        if badness.any():
            badness[np.isinf(values)], badness[np.isnan(values)] = INF, NAN
        return badness

    def clear(self) -> None:
        self._known.clear()
        self._deferred.clear()

    def forget(self, array: np.ndarray) -> None:
        self._known.pop(id(array), None)

    def prune(self) -> None:
        """Forget the numbers that nothing else refers to, and what an engine has written over."""
        alone = (np.zeros(1), None)
        count = sys.getrefcount(alone[0])
        self._known = {k: v for k, v in self._known.items() if sys.getrefcount(v[0]) > count}
        for owner, sources in self._known.values():
            is_buffer = type(owner) is np.ndarray and owner.flags.forc
            if is_buffer and owner.size == sources.size <= _MAX_BUFFER:
                sources[self.badness_of(owner.ravel("K")) == 0] = None

    def put(self, number: Any, sources: np.ndarray | None) -> None:
        """None says that the number is healthy now, whatever it held before."""
        key, owner, size, cells = _memory(number)
        if key not in self._known or self._known[key][1].size != size:
            if sources is None:
                return
            self._known[key] = owner, filled_with(None, (size,))  # alive, its id stays unique
        self._known[key][1][cells()] = None if sources is None else np.ravel(sources)

    def of(self, number: Any) -> Traced:
        if deferred := self._deferred.pop(id(number), None):
            deferred[1](number)
        values = as_floats(number)
        badness = self.badness_of(values)
        if not badness.any():
            return Traced(values, badness, None)
        key, _, size, cells = _memory(number)
        known: Any = None
        if key in self._known and self._known[key][1].size == size:
            known = self._known[key][1][cells()].reshape(values.shape)
        return Traced(values, badness, np.where(badness > 0, known, filled_with(None, ())))


def filled_with(source: Source | None, shape: tuple[int, ...]) -> np.ndarray:
    """An array of sources that are all the same."""
    return np.full(shape, source, dtype=object)


def lacking(badness: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """The elements that are bad, and have no source yet."""
    return np.asarray((badness > 0) & (sources == filled_with(None, ())))


def _memory(number: Any) -> tuple[int, Any, int, Any]:
    """A key for the number's memory, its owner and size, and a function that finds its cells."""
    if is_torch(number):
        storage = number.untyped_storage()
        size, first = storage.nbytes() // number.element_size(), number.storage_offset()
        cells = functools.partial(_cells, first, number.shape, number.stride())
        return storage.data_ptr(), storage, size, cells
    owner = number
    while isinstance(owner, np.ndarray) and isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(number, np.ndarray) and owner.dtype == number.dtype and owner.flags.forc:
        first = (number.ctypes.data - owner.ctypes.data) // number.itemsize
        steps = [stride // number.itemsize for stride in number.strides]
        return id(owner), owner, owner.size, functools.partial(_cells, first, number.shape, steps)
    return id(number), number, int(np.size(number)), lambda: slice(None)


def _cells(first: int, shape: Any, steps: Any) -> np.ndarray:
    axes = np.indices(tuple(shape), sparse=True)
    return np.ravel(sum((axis * step for axis, step in zip(axes, steps, strict=True)), first))
