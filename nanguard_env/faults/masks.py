"""Action masks: where an env keeps them, and when one leaves no legal action."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..spaces.fields import Path, children, get, leaves, walk
from .fault import Fault
from .numbers import as_numbers, describe, first_bad, widen

KEY = "action_mask"
NO_MASK: Any = object()


class MaskRule:
    """The masks of one action space. A mask has one part for each choice that an action makes."""

    def __init__(self, action_space: Space) -> None:
        sizes = [size for field in walk(action_space, "action") for size in _sizes(field.space)]
        self._size, self._starts = sum(sizes), np.cumsum([0, *sizes[:-1]])
        self._single_shape = (self._size,) if len(sizes) == 1 else None
        self._is_binary = isinstance(action_space, spaces.MultiBinary)
        self._children = {key: MaskRule(child) for key, child in children(action_space) or ()}

    def faults(self, mask: Any, exact_size: bool = False) -> list[Fault]:
        if (
            type(mask) is np.ndarray
            and mask.shape == self._single_shape
            and mask.dtype.kind in "biu"
            and mask.tobytes().strip(b"\0")
        ):
            return []
        if parts := self._by_child(mask):
            return [fault for rule, part in parts for fault in rule.faults(part)][:1]
        array = flat_mask(mask)
        if array is None or (exact_size and not self._children and array.size != self._size):
            found = describe(mask) if array is None else f"{array.size}"
            expected = f"{self._size} flags" if self._size else "flags"
            return [Fault("malformed", KEY, detail=f"expected {expected}, got {found}")]
        if not np.isfinite(array).all():
            return first_bad(KEY, array, -np.inf, np.inf)
        empty = self._empty_parts(array[None])[0]
        index = (int(empty.argmax()),) if len(empty) > 1 else None
        return [Fault("empty_mask", KEY, index)] if empty.any() else []

    def bad_rows(self, masks: Any) -> np.ndarray:
        """`masks` is an array or list with a row each, or a dict or tuple of those."""
        if isinstance(masks, Mapping | tuple):
            return np.array([bool(self.faults(mask_row(masks, row))) for row in _rows(masks)])
        array = as_numbers(masks)
        if array is None:
            return np.array([bool(self.faults(mask)) for mask in masks])
        array = array.reshape(len(array), -1)
        return np.asarray(self._empty_parts(array).any(axis=1) | ~np.isfinite(array).all(axis=1))

    def _by_child(self, mask: Any) -> list[tuple["MaskRule", Any]]:
        """The parts of a mask that is nested like the action space. None masks nothing."""
        parts = dict(enumerate(mask)) if isinstance(mask, tuple) else mask
        if not (isinstance(parts, Mapping) and parts.keys() <= self._children.keys()):
            return []
        rules = ((self._children[key], part) for key, part in parts.items() if part is not None)
        return [(rule, part) for rule, part in rules if rule._size]

    def _empty_parts(self, rows: np.ndarray) -> np.ndarray:
        if self._size and rows.shape[1] == self._size:
            return ~np.logical_or.reduceat(rows != 0, self._starts, axis=1)
        # Gymnasium's own MultiBinary masks have one entry a bit, where 0 means "must be 0".
        return np.asarray(~(rows.any(axis=1, keepdims=True) | self._is_binary))


def _sizes(space: Space) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def is_maskable(action_space: Space) -> bool:
    return any(_sizes(field.space) for field in walk(action_space, "action"))


def mask_row(masks: Any, row: int) -> Any:
    if isinstance(masks, Mapping):  # in a vector env's info, "_key" says which rows have "key"
        return {k: mask_row(part, row) for k, part in masks.items() if not str(k).startswith("_")}
    return tuple(mask_row(part, row) for part in masks) if isinstance(masks, tuple) else masks[row]


def _rows(masks: Any) -> range:
    return range(len(next(leaves(masks, ""))[1]))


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
    if isinstance(mask, tuple):
        return tuple(map(all_legal, mask))
    return None if mask is None else np.ones_like(mask)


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
