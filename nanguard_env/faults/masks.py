"""Action masks: where an env keeps them, and when one leaves no legal action."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..spaces.fields import Path, get, walk
from .fault import Fault
from .numbers import as_numbers, describe, first_bad, widen

KEY = "action_mask"
NO_MASK: Any = object()


class MaskRule:
    """The masks of one action space. A mask has one part for each choice that an action makes."""

    def __init__(self, action_space: Space) -> None:
        sizes: list[int] = []
        if isinstance(action_space, spaces.Discrete):
            sizes = [int(action_space.n)]
        elif isinstance(action_space, spaces.MultiDiscrete):
            sizes = action_space.nvec.ravel().tolist()
        elif isinstance(action_space, spaces.MultiBinary):
            sizes = [2] * int(np.prod(action_space.shape))
        self._size, self._starts = sum(sizes), np.cumsum([0, *sizes[:-1]])
        self._single_shape = (self._size,) if len(sizes) == 1 else None
        self._is_binary = isinstance(action_space, spaces.MultiBinary)

    def faults(self, mask: Any, exact_size: bool = False) -> list[Fault]:
        if (
            type(mask) is np.ndarray
            and mask.shape == self._single_shape
            and mask.dtype.kind in "biu"
            and mask.tobytes().strip(b"\0")
        ):
            return []
        array = flat_mask(mask)
        if array is None or (exact_size and self._size and array.size != self._size):
            found = describe(mask) if array is None else f"{array.size}"
            expected = f"{self._size} flags" if self._size else "flags"
            return [Fault("malformed", KEY, detail=f"expected {expected}, got {found}")]
        if not np.isfinite(array).all():
            return first_bad(KEY, array, -np.inf, np.inf)
        empty = self._empty_parts(array[None])[0]
        index = (int(empty.argmax()),) if len(empty) > 1 else None
        return [Fault("empty_mask", KEY, index)] if empty.any() else []

    def bad_rows(self, masks: Any) -> np.ndarray:
        array = as_numbers(masks)
        if array is None:
            return np.ones(len(masks), bool)
        array = array.reshape(len(array), -1)
        return self._empty_parts(array).any(axis=1) | ~np.isfinite(array).all(axis=1)

    def _empty_parts(self, rows: np.ndarray) -> np.ndarray:
        if self._size and rows.shape[1] == self._size:
            return ~np.logical_or.reduceat(rows != 0, self._starts, axis=1)
        # Gymnasium's own MultiBinary masks have one entry a bit, where 0 means "must be 0".
        return ~(rows.any(axis=1, keepdims=True) | self._is_binary)


def is_maskable(action_space: Space) -> bool:
    discrete = (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
    return any(isinstance(field.space, discrete) for field in walk(action_space, "action"))


def masks_in(observation_space: Space, action_space: Space) -> list[tuple[str, Path, MaskRule]]:
    """The masks among an observation's fields. Grouped agents have one each."""
    found = []
    for name, path, _ in walk(observation_space, "observation"):
        if path[-1:] == (KEY,):
            matching = [f.space for f in walk(action_space, "action") if f.path == path[:-1]]
            found.append((name, path, MaskRule(matching[0] if matching else action_space)))
    return found


def info_mask(info: Any) -> Any:
    mask = info.get(KEY) if isinstance(info, dict) else None
    return NO_MASK if mask is None else mask


def all_legal(mask: Any) -> Any:
    """Stands in for a bad mask on a cut step, where a trainer may still take its logarithm."""
    if isinstance(mask, Mapping):
        return {key: all_legal(part) for key, part in mask.items()}
    return tuple(map(all_legal, mask)) if isinstance(mask, tuple) else np.ones_like(mask)


def observed_mask(observation: Any, path: Path) -> Any:
    try:
        return get(observation, path)
    except (LookupError, TypeError):  # the observation's own check reports that
        return NO_MASK


def flat_mask(mask: Any) -> np.ndarray | None:
    array = as_numbers(mask)
    if array is not None:
        return widen(array).ravel()
    if isinstance(mask, Mapping | tuple | list):  # one array for each part
        parts = [flat_mask(part) for part in (mask.values() if isinstance(mask, Mapping) else mask)]
        known = [part for part in parts if part is not None]
        if known and len(known) == len(parts):
            return np.concatenate(known)
    return None
