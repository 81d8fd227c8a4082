"""How the sources of bad elements carry through an operation."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from ...values import is_torch
from ..source import HUGE, INF, NAN, Source
from .labels import BENIGN, UNTRACED, Traced, filled_with, lacking
from .numbers import is_pandas, table_behind

_REDUCTIONS = {"sum", "fsum", "mean", "average", "std", "var", "prod", "dot", "norm", "hypot"}
# These spread a bad element over their result, where another function may have made the new ones.
_SPREADING = {"moving", "dot", "matmul", "cross", "outer", "einsum", "solve", "cumsum", "convolve"}
_SKIPPED = "It came out of a function that passes over NaN, and that was given some."
_EITHER = Source("unknown", why=_SKIPPED)
_ALIGNED = Source("unknown", why="It came from tables whose labels differ.")


def inherited(result: Traced, inputs: list[Traced], how: str, kind: int) -> np.ndarray:
    """For each element of the result, the source among the inputs that are bad in this way.

    `how` is "elementwise", "selecting" as `np.minimum` does, "where", "aligning" as pandas does,
    "moving" to places that we could not follow, "skipping" for a function that may pass over NaN,
    or the name of a function whose workings we do not know.
    """
    shape = result.values.shape
    carriers = [one for one in inputs if (one.badness == kind).any()]
    if not carriers:
        return filled_with(None, shape)
    if how == "where" and len(inputs) == 3 and _broadcast(inputs, shape):
        yes, no = (_own(one, kind) for one in inputs[1:])
        return np.broadcast_to(np.where(inputs[0].values != 0, yes, no), shape).copy()
    if how == "selecting" and kind != NAN and _broadcast(inputs, shape):
        sources = filled_with(None, shape)
        for one in reversed(carriers):  # of equals the first, which is the value that was clipped
            sources = np.where(one.values == result.values, _own(one, kind), sources)
        return sources
    if how in ("elementwise", "selecting") and _broadcast(inputs, shape):
        columns = [np.broadcast_to(_own(one, kind), shape) for one in carriers]
        sources = columns[0].copy()
        for at in map(tuple, np.argwhere(result.badness > 0)) if columns[1:] else ():
            sources[at] = merged((c[at] for c in columns if c[at] is not None), all_flow=True)
        return sources
    if how == "aligning":
        return filled_with(_ALIGNED, shape)
    is_partly_bad = not all(one.badness.all() for one in carriers)
    if how == "skipping" and kind == NAN and is_partly_bad:
        return filled_with(_EITHER, shape)
    everything = [s for one in carriers for s in one.sources[one.badness == kind]]
    has_grown = np.count_nonzero(result.badness == kind) > len(everything)
    source = merged(everything, all_flow=not shape and how in _REDUCTIONS)
    if source and source.place() and has_grown and is_partly_bad and how not in _SPREADING:
        why = f"It came from {_name_of(source)}, or from a function that this was passed to."
        source = Source("unknown", why=why)
    return filled_with(source, shape)


def parent(
    result: Traced, inputs: list[Traced], how: str, fresh: np.ndarray, call: int
) -> Source | None:
    """That of the infinity, or of the large value, that these elements were made from."""
    kind = result.badness[fresh].flat[0]
    if kind != INF and (infinite := inherited(result, inputs, how, INF)[fresh].flat[0]):
        return infinite
    sizes = [float(_sizes(one, how, fresh.shape)[fresh].flat[0]) for one in inputs]
    if kind == NAN or not sizes or min(sizes) * max(sizes) < 1:  # as in a division by nearly 0
        return None
    largest = inputs[sizes.index(max(sizes))]
    found = inherited(result, [largest], how, HUGE)[fresh].flat[0]
    if found is None or found is UNTRACED or found.kind in ("constant", "benign", "data"):
        return None
    # The env's state, or an engine's.
    is_state = any(one.kind != "operation" or one.order()[0] < call for one in found.chain())
    return found if is_state or kind == INF else None


def merged(sources: Iterable[Source | None], all_flow: bool) -> Source | None:
    """One source for a value that came from these. With `all_flow`, each of them reached it."""
    distinct = [source or UNTRACED for source in dict.fromkeys(sources) if source is not BENIGN]
    first = min(distinct, key=Source.order, default=None)
    if first is None or all_flow:
        return first
    places = {source.place(): source for source in distinct}
    if len(places) > 1:
        names = ", ".join(map(_name_of, list(places.values())[:5]))
        return Source("unknown", why=f"It came from one of these: {names}.")
    if any(source.index != first.index for source in distinct):  # we know only the holder
        return dataclasses.replace(first, index=None, element="")
    return first


def without_amplified(
    found: np.ndarray, result: Traced, inputs: list[Traced], how: str, limit: float
) -> np.ndarray:
    """An operation is the source of what it takes past the limit.

    Nor is a large constant or stored value to blame for a product that is larger still.
    """
    size, shape = np.abs(result.values), result.values.shape
    largest = np.max([np.zeros(shape), *(_sizes(one, how, shape) for one in inputs)], axis=0)
    passive = np.vectorize(lambda s: s is not None and s.kind in ("stored", "constant"), [bool])
    blameless = found == filled_with(BENIGN, ())
    blameless |= passive(found) & (size > largest * 1.001)
    blameless |= (size > limit) & (largest <= limit)
    return np.where(blameless, filled_with(None, ()), found)


def stand_in(container: Any, before: Any, sources: np.ndarray) -> tuple[Any, Any]:
    """The sources in a table like `before`, and what takes the same keys as `container`."""
    if not is_pandas(before):
        return sources, sources.flat if isinstance(container, np.flatiter) else sources
    table = type(before)(sources, *before.axes, dtype=object, copy=True)
    return table, table if table_behind(container) is container else getattr(table, container.name)


def plain_key(key: Any) -> Any:
    """An index, with NumPy arrays in place of tensors."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    return key.cpu().numpy() if is_torch(key) else key


def _sizes(one: Traced, how: str, shape: tuple[int, ...]) -> np.ndarray:
    """For each element of a result, the size of what this input has given to it."""
    sizes = np.abs(one.values)
    is_aligned = how in ("elementwise", "selecting") and _broadcast([one], shape)
    return np.broadcast_to(sizes if is_aligned else sizes.max(initial=0.0), shape)


def _own(one: Traced, kind: int) -> np.ndarray:
    sources = one.every_source()
    sources = np.where(lacking(one.badness, sources), filled_with(UNTRACED, ()), sources)
    return np.where(one.badness == kind, sources, filled_with(None, ()))


def _broadcast(inputs: list[Traced], shape: tuple[int, ...]) -> bool:
    try:
        return np.broadcast_shapes(shape, *(one.values.shape for one in inputs)) == shape
    except ValueError:
        return False


def _name_of(source: Source) -> str:
    return str(source.site) if source.made else getattr(source.holder, "name", "?")
