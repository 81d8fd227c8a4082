"""Which source each bad element has, and how that carries through an operation."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from .holders import Holder
from .instrument import Site
from .values import as_floats

NAN, INF, HUGE = 1, 2, 3
_REDUCTIONS = {"sum", "fsum", "mean", "average", "std", "var", "prod", "dot", "norm", "hypot"}


class Moment(NamedTuple):
    call: int
    operation: int
    site: Site


@dataclasses.dataclass(eq=False)
class Source:
    """Where one or more bad elements came from."""

    kind: str
    """An Origin's kind; or "held" before we look further back, or "benign" if it is routine."""
    made: Moment | None = None
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    value: float = np.nan
    parent: "Source | None" = None
    """For a NaN made from an infinity: the source of that."""
    why: str = ""
    holder: Holder | None = None
    index: tuple[int, ...] | None = None
    held_at: int = 0
    read: Moment | None = None

    def order(self) -> tuple[int, int]:
        return (self.made.call, self.made.operation) if self.made else (-2, 0)

    def place(self) -> Any:
        return self.made.site if self.made else self.holder


BENIGN = Source("benign")
UNSEEN = Source("unknown", why="It was not made by Python code that could be traced.")


class Traced(NamedTuple):
    """A number or array, as it was when an operation took it."""

    values: np.ndarray
    badness: np.ndarray
    sources: np.ndarray | None


class Labels:
    """The source of each bad element, by the identity of the number or array that has it."""

    def __init__(self, limit: float | None) -> None:
        """With a `limit`, what is bad is a value beyond it; without, NaN and infinity."""
        self._limit = limit
        self._known: dict[int, tuple[Any, np.ndarray]] = {}

    def badness_of(self, number: Any) -> np.ndarray:
        """For each element: NAN, INF, HUGE or 0."""
        values = as_floats(number)
        if self._limit is not None:
            return np.asarray((np.abs(values) > self._limit) * np.uint8(HUGE))
        return np.asarray(np.isnan(values) * np.uint8(NAN) + np.isinf(values) * np.uint8(INF))

    def clear(self) -> None:
        self._known.clear()

    def put(self, number: Any, sources: np.ndarray) -> None:
        self._known[id(number)] = number, sources  # keeping it alive keeps its id unique

    def of(self, number: Any) -> Traced:
        """The sources are None where an element is healthy, or nobody saw it being made."""
        values = as_floats(number)
        badness = self.badness_of(values)
        if not badness.any():
            return Traced(values, badness, None)
        known = self._known.get(id(number), (None, None))[1]
        if known is None or known.shape != values.shape:
            known = filled_with(None, values.shape)
        sources = np.where(badness > 0, known, None)  # type: ignore[call-overload]
        if isinstance(number, np.ndarray) and (unseen := lacking(badness, sources)).any():
            sources[unseen] = merged(self._through_views(number), all_flow=False)
        return Traced(values, badness, sources)

    def _through_views(self, array: np.ndarray) -> list[Source]:
        return [
            source
            for other, sources in self._known.values()
            if isinstance(other, np.ndarray) and other is not array and np.shares_memory(array, other)
            for source in sources.flat
            if source is not None
        ]


def filled_with(source: Source | None, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, source, dtype=object)


def lacking(badness: np.ndarray, sources: np.ndarray) -> np.ndarray:
    return np.asarray((badness > 0) & np.equal(sources, None))  # type: ignore[call-overload]


def merged(sources: Iterable[Source | None], all_flow: bool) -> Source | None:
    """One source for a value that came from these. With `all_flow`, each of them reached it."""
    distinct = [source or UNSEEN for source in dict.fromkeys(sources) if source is not BENIGN]
    places = {source.place(): source for source in distinct}
    if len(places) > 1 and not all_flow:
        names = [
            f"{s.made.site.file}:{s.made.site.line}" if s.made else getattr(s.holder, "name", "?")
            for s in places.values()
        ]
        return Source("unknown", why=f"It came from one of these: {', '.join(names[:5])}.")
    return min(distinct, key=Source.order, default=None)


def inherited(result: Traced, inputs: list[Traced], how: str, kind: int) -> np.ndarray:
    """For each element of the result, the source among the inputs that are bad in this way.

    `how` is "elementwise", "where", or the name of a function whose workings we do not know.
    """
    shape = result.values.shape
    carriers = [
        (one.badness == kind, one.sources)
        for one in inputs
        if one.sources is not None and (one.badness == kind).any()
    ]
    if not carriers:
        return filled_with(None, shape)
    if how == "where" and len(inputs) == 3 and _broadcast(inputs, shape):
        yes, no = (_own(one, kind) for one in inputs[1:])
        return np.broadcast_to(np.where(inputs[0].values != 0, yes, no), shape).copy()
    if how == "elementwise" and _broadcast(inputs, shape):
        columns = [np.broadcast_to(_own(one, kind), shape) for one in inputs]
        sources = filled_with(None, shape)
        for at in map(tuple, np.argwhere(result.badness > 0)):
            sources[at] = merged((c[at] for c in columns if c[at] is not None), all_flow=True)
        return sources
    laid_out = _end_to_end(inputs, result)
    if laid_out is not None:
        return np.concatenate([_own(one, kind).ravel() for one in laid_out]).reshape(shape)
    everything = (source for bad, sources in carriers for source in sources[bad])
    return filled_with(merged(everything, all_flow=not shape and how in _REDUCTIONS), shape)


def _own(one: Traced, kind: int) -> np.ndarray:
    if one.sources is None:
        return filled_with(None, one.values.shape)
    sources = np.where(lacking(one.badness, one.sources), filled_with(UNSEEN, ()), one.sources)
    return np.where(one.badness == kind, sources, None)  # type: ignore[call-overload]


def _broadcast(inputs: list[Traced], shape: tuple[int, ...]) -> bool:
    try:
        return np.broadcast_shapes(shape, *(one.values.shape for one in inputs)) == shape
    except ValueError:
        return False


def _end_to_end(inputs: list[Traced], result: Traced) -> list[Traced] | None:
    """The leading inputs, if the result is those laid end to end, as by `np.concatenate`."""
    sizes = np.cumsum([one.values.size for one in inputs])
    count = int(np.searchsorted(sizes, result.values.size)) + 1
    if count > len(inputs) or sizes[count - 1] != result.values.size:
        return None
    joined = np.concatenate([one.values.ravel() for one in inputs[:count]])
    with np.errstate(all="ignore"):
        same = np.isclose(joined, result.values.ravel(), rtol=1e-2, atol=1e-6, equal_nan=True)
    overflowed = np.isfinite(joined) & np.isinf(result.values.ravel())  # in a cast
    return inputs[:count] if (same | overflowed).all() else None
