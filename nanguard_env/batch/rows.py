"""Reading and replacing the rows of a batch of values."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Dict

from ..spaces.fields import Keys, children, unpack_as
from ..values import Packed, quietly
from ..values.tensors import arrays_in, on_host
from .tensors.copies import DeviceCopy


def batch_of(space: Space, kept: Packed) -> Any:
    """The batch that was packed, or copied on its device, in NumPy."""
    if isinstance(copy := kept[1], DeviceCopy):
        return from_paths(space, on_host(copy.arrays))
    return unpack_as(space, kept)


def from_paths(space: Space, arrays: Mapping[Keys, Any], path: Keys = ()) -> Any:
    """The value that has these arrays, with None for any other."""
    parts = children(space)
    if parts is None:
        return arrays.get(path)
    values = {key: from_paths(child, arrays, (*path, key)) for key, child in parts}
    return values if isinstance(space, Dict) else tuple(values.values())


def row_count(batch: object) -> int:
    """How many rows it has. That is 0 if it has no array."""
    return next((len(one) for one in arrays_in(batch).values() if one.ndim), 0)


def row_of(space: Space, batch: Any, row: int) -> object:
    """One sub-env's value, where `space` is that of one sub-env. None has None in each row."""
    parts = children(space)
    if batch is None or parts is None:
        return None if batch is None else batch[row]
    values = {key: row_of(child, batch[key], row) for key, child in parts}
    return values if isinstance(batch, Mapping) else tuple(values.values())


def stack_rows(space: Space, rows: list[Any]) -> object:
    """The batch that has these rows, with a list for each leaf. What a row lacks is None."""
    parts = children(space)
    if parts is None:
        return rows
    values = {key: stack_rows(child, [_part(row, key) for row in rows]) for key, child in parts}
    return values if isinstance(space, Dict) else tuple(values.values())


@quietly
def with_rows(space: Space, batch: Any, rows: Mapping[int, Any]) -> object:
    """A copy of the batch with some rows replaced."""
    if not rows:
        return batch
    parts = children(space)
    if parts is not None:
        values = {
            key: with_rows(child, batch[key], {row: value[key] for row, value in rows.items()})
            for key, child in parts
        }
        return {**batch, **values} if isinstance(batch, Mapping) else tuple(values.values())
    if isinstance(batch, tuple):
        return tuple(rows.get(row, value) for row, value in enumerate(batch))
    array = np.array(batch)
    for row, value in rows.items():
        array[row] = value
    if array.dtype.kind == "O":
        return array.astype(space.dtype)
    if array.dtype.kind == "f" and np.dtype(space.dtype).kind != "f":  # perhaps only for a NaN
        cast = array.astype(space.dtype)
        return cast if np.array_equal(cast, array) else array
    return array


def with_rewards(batch: object, rows: Mapping[int, object]) -> object:
    """A copy of the rewards with some replaced. It is float64 if their dtype cannot hold those."""
    if not rows:
        return batch
    own = np.asarray(batch)
    exact = own.astype(object)
    for row, reward in rows.items():
        exact[row] = reward
    exact = exact.astype(np.float64)
    with np.errstate(all="ignore"):
        cast = exact if own.dtype.kind == "O" else exact.astype(own.dtype)
        return cast if np.allclose(cast, exact, rtol=1e-6, atol=0) else exact


def _part(value: Any, key: object) -> object:
    try:
        return value[key]
    except (LookupError, TypeError):
        return None
