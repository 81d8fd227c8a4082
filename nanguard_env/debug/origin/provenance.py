"""How the sources of bad elements carry through an operation."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..values import is_pandas, is_tensor, table_behind
from .labels import BENIGN, NAN, UNSEEN, Source, Traced, filled_with, lacking

_REDUCTIONS = {"sum", "fsum", "mean", "average", "std", "var", "prod", "dot", "norm", "hypot"}
_SKIPPED = "It came out of a function that passes over NaN, and that was given some."
_EITHER = Source("unknown", why=_SKIPPED)


def inherited(result: Traced, inputs: list[Traced], how: str, kind: int) -> np.ndarray:
    """For each element of the result, the source among the inputs that are bad in this way.

    `how` is "elementwise", "selecting" as `np.minimum` does, "where", "layout", "skipping" for a
    function that may pass over NaN, or the name of a function whose workings we do not know.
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
    laid_out = _end_to_end(inputs, result) if how == "layout" else None
    if laid_out is not None:
        return np.concatenate([_own(one, kind).ravel() for one in laid_out]).reshape(shape)
    if how == "skipping" and kind == NAN and not all(one.badness.all() for one in carriers):
        return filled_with(_EITHER, shape)
    everything = (s for one in carriers for s in one.sources[one.badness == kind])
    return filled_with(merged(everything, all_flow=not shape and how in _REDUCTIONS), shape)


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


def without_amplified(found: np.ndarray, result: Traced, inputs: list[Traced]) -> np.ndarray:
    """A large constant or stored value is not to blame for a product that is larger still."""
    largest = max((np.abs(one.values).max(initial=0.0) for one in inputs), default=0.0)
    passive = np.vectorize(lambda s: s is not None and s.kind in ("held", "constant"), [bool])
    blameless = found == filled_with(BENIGN, ())
    blameless |= passive(found) & (np.abs(result.values) > largest * 1.001)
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
    return key.cpu().numpy() if is_tensor(key) else key


def _own(one: Traced, kind: int) -> np.ndarray:
    sources = one.every_source()
    sources = np.where(lacking(one.badness, sources), filled_with(UNSEEN, ()), sources)
    return np.where(one.badness == kind, sources, filled_with(None, ()))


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
    if any(one.badness.any() for one in inputs[count:]):
        return None
    joined = np.concatenate([one.values.ravel() for one in inputs[:count]])
    with np.errstate(all="ignore"):
        same = np.isclose(joined, result.values.ravel(), rtol=1e-2, atol=1e-6, equal_nan=True)
    overflowed = (np.abs(joined) > 65504) & np.isinf(result.values.ravel())  # in a cast
    return inputs[:count] if (same | overflowed).all() else None
