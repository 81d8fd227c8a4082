"""The space of a batch that does not declare all that it returns."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces


def space_of(batch: Any, size: int, declared: Space | None, is_binding: bool) -> Space | None:
    """That of one row. What is `declared` stays if it `is_binding`, and otherwise if it fits."""
    if isinstance(batch, Mapping) and (isinstance(declared, spaces.Dict | None) or not is_binding):
        own = declared.spaces if isinstance(declared, spaces.Dict) else {}
        seen = {key: space_of(part, size, own.get(key), is_binding) for key, part in batch.items()}
        parts = {**own, **seen} if is_binding else seen
        return spaces.Dict([(key, part) for key, part in parts.items() if part is not None])
    if declared is not None and is_binding:
        return declared
    if isinstance(batch, tuple | list) and declared is None:
        items = [space_of(part, size, None, is_binding) for part in batch]
        return spaces.Tuple(items) if items and None not in items else None  # type: ignore[arg-type]
    if not (isinstance(batch, np.ndarray) and has_rows(batch, size)):
        return declared
    is_alike = declared is not None and declared.shape == batch.shape[1:]
    if is_alike and (np.dtype(getattr(declared, "dtype", None)).kind == "f") == (
        batch.dtype.kind == "f"
    ):
        return declared
    if batch.dtype.kind in "iu":
        low, high = np.iinfo(batch.dtype).min, np.iinfo(batch.dtype).max
        return spaces.Box(low, high, batch.shape[1:], batch.dtype.type)
    bounds = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(batch.dtype.kind)
    return bounds and spaces.Box(*bounds, batch.shape[1:], batch.dtype.type)


def has_rows(array: Any, size: int) -> bool:
    """Whether it has some values for each sub-env."""
    return tuple(array.shape[:1]) == (size,) and 0 not in array.shape
