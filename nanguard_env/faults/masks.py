"""Action masks: where an env keeps them, and when one leaves no legal action."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..spaces import Keys, children, get, leaves, replace, walk
from ..values import as_numbers, describe, unmasked, vdot, widen
from ..values.tensors import restored
from .fault import Fault
from .numbers import first_bad
from .transition import ABSENT, Transition

KEY = "action_mask"


class MaskCheck:
    """The masks of one agent: from `action_masks()`, in its observation, and in its info."""

    def __init__(self, observation_space: Space, action_space: Space, enabled: bool) -> None:
        self._rule = _MaskRule(action_space)
        self.enabled = enabled and self._rule.size > 0
        self.observed: list[tuple[str, Keys, _MaskRule]] = []
        for name, path, _ in walk(observation_space, "observation") if self.enabled else ():
            if path[-1:] == (KEY,):  # grouped agents have one each
                own = [f.space for f in walk(action_space, "action") if f.path == path[:-1]]
                self.observed.append((name, path, _MaskRule(own[0]) if own else self._rule))

    def faults(self, observation: object, info: object, asked: object) -> list[Fault]:
        """The first fault in the masks on offer. `asked` is what `action_masks()` returned."""
        if asked is not ABSENT and (found := self._rule.faults(asked, exact_size=True)):
            return found
        for _, path, rule in self.observed:
            if found := rule.faults(_observed_mask(observation, path)):
                return found
        return self._rule.faults(info_mask(info)) if isinstance(info, dict) and info else []

    def suspects(self, observations: object, in_infos: object, asked: object) -> list[int]:
        """The rows of a batch for which `faults` may find one."""
        rows = [*self._rule.suspects(asked, exact_size=True), *self._rule.suspects(in_infos)]
        for _, path, rule in self.observed:
            rows += rule.suspects(_observed_mask(observations, path))
        return rows

    def is_spoilt_by(self, faults: list[Fault]) -> bool:
        """Whether any of these faults is in an observation's mask."""
        fields = tuple(f"{fault.field}." for fault in faults)
        return any(f"{name}.".startswith(fields) for name, _, _ in self.observed)

    def lift(self, transition: Transition) -> Transition:
        """Let each bad mask allow everything. On a cut step, a trainer still takes its log."""
        observation, info = transition.observation, transition.info
        for _, path, rule in self.observed:
            if rule.faults(mask := _observed_mask(observation, path)):
                observation = replace(observation, path, _all_legal(mask))
        if self._rule.faults(mask := info_mask(info)):
            info = {**info, KEY: _all_legal(mask)}
        return transition._replace(observation=observation, info=info)


class _MaskRule:
    """The masks of one action space. A mask has one part for each choice that an action makes."""

    def __init__(self, action_space: Space) -> None:
        sizes = [size for field in walk(action_space, "action") for size in _sizes(field.space)]
        self.size, self._starts = sum(sizes), np.cumsum([0, *sizes[:-1]])
        self._is_binary = isinstance(action_space, spaces.MultiBinary)
        self._children = {key: _MaskRule(child) for key, child in children(action_space) or ()}

    def screen(self, mask: object, exact_size: bool = False) -> bool:
        """Whether it surely has no fault. False means: look carefully."""
        flags = None if self._children and isinstance(mask, Mapping | tuple) else _flags(mask)
        if flags is None:
            return False
        if len(flags) != self.size:
            return not exact_size and (self._is_binary or flags != bytes(len(flags)))
        if len(self._starts) == 1:
            return flags != bytes(self.size)
        in_each_part = np.maximum.reduceat(np.frombuffer(flags, np.uint8), self._starts)
        return 0 not in in_each_part.tobytes()

    def faults(self, mask: object, exact_size: bool = False) -> list[Fault]:
        if mask is ABSENT or self.screen(mask, exact_size):
            return []
        return self.look_carefully(mask, exact_size)

    def look_carefully(self, mask: object, exact_size: bool = False) -> list[Fault]:
        if parts := self._by_child(mask):
            return [fault for rule, part in parts for fault in rule.faults(part)][:1]
        array = flat_mask(mask)
        if array is None or (exact_size and not self._children and array.size != self.size):
            found = describe(mask) if array is None else f"{array.size}"
            expected = f"{self.size} flags" if self.size else "flags"
            return [Fault("malformed", KEY, detail=f"expected {expected}, got {found}")]
        if not np.isfinite(array).all():
            return first_bad(KEY, array, -np.inf, np.inf)
        empty = self._empty_parts(array[None])[0]
        index = (int(empty.argmax()),) if len(empty) > 1 else None
        return [Fault("empty_mask", KEY, index)] if empty.any() else []

    def suspects(self, masks: Any, exact_size: bool = False) -> list[int]:
        """`masks` is an array or list with a row each, or a dict or tuple of those."""
        if masks is ABSENT:
            return []
        array = None if isinstance(masks, Mapping | tuple) else as_numbers(masks)
        if array is not None and array.size == len(array) * self.size:
            array = array.reshape(len(array), -1)
            bad = self._empty_parts(array).any(axis=1) | ~np.isfinite(array).all(axis=1)
            return np.flatnonzero(bad).tolist()
        rows = range(len(next(leaves(masks, ""))[1]))
        return [row for row in rows if self.faults(mask_row(masks, row), exact_size)]

    def _by_child(self, mask: object) -> list[tuple["_MaskRule", object]]:
        """The parts of a mask that is nested like the action space. None masks nothing."""
        parts = dict(enumerate(mask)) if isinstance(mask, tuple) else mask
        if not (isinstance(parts, Mapping) and parts.keys() <= self._children.keys()):
            return []
        rules = ((self._children[key], part) for key, part in parts.items() if part is not None)
        return [(rule, part) for rule, part in rules if rule.size]

    def _empty_parts(self, rows: np.ndarray) -> np.ndarray:
        if self.size and rows.shape[1] == self.size:
            return ~np.logical_or.reduceat(rows != 0, self._starts, axis=1)
        # Gymnasium's own MultiBinary masks have one entry a bit, where 0 means "must be 0".
        return np.asarray(~(rows.any(axis=1, keepdims=True) | self._is_binary))


def info_mask(info: object) -> object:
    """The mask in an info, or ABSENT."""
    mask = info.get(KEY) if isinstance(info, dict) else None
    return ABSENT if mask is None else mask


def mask_row(masks: Any, row: int) -> object:
    """One sub-env's mask, out of those of a batch."""
    if isinstance(masks, Mapping):  # in a vector env's info, "_key" says which rows have "key"
        return {k: mask_row(part, row) for k, part in masks.items() if not str(k).startswith("_")}
    if isinstance(masks, tuple):
        return tuple(mask_row(part, row) for part in masks)
    return ABSENT if masks is ABSENT else masks[row]


def flat_mask(mask: object) -> np.ndarray | None:
    """All the flags of a mask in one array, or None if it is no mask."""
    array = as_numbers(mask)
    if array is not None:
        return widen(array).ravel()
    if isinstance(mask, Mapping | tuple | list):  # one array for each part
        parts = [flat_mask(part) for part in (mask.values() if isinstance(mask, Mapping) else mask)]
        known = [part for part in parts if part is not None]
        if known and len(known) == len(parts):
            return np.concatenate(known)
    return None


def _flags(mask: Any) -> bytes | None:
    """A byte for each entry, which is 0 if that is illegal. None, unless all are finite numbers."""
    if type(mask) is not np.ndarray:
        if type(mask) in (list, tuple) and mask:
            if type(mask[0]) in (np.ndarray, list, tuple):
                parts = list(map(_flags, mask))
                return None if None in parts else b"".join(parts)  # type: ignore[arg-type]
            try:
                return bytes(mask)
            except (TypeError, ValueError):  # they are floats, or NumPy's bools
                pass
        if (mask := as_numbers(mask)) is None:
            return None
    kind = mask.dtype.kind
    if kind in "biu" or (kind == "f" and math.isfinite(vdot(mask, mask))):
        return (mask if mask.itemsize == 1 else mask.astype(bool)).tobytes()
    return None


def _sizes(space: Space) -> list[int]:
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    return [2] * int(np.prod(space.shape)) if isinstance(space, spaces.MultiBinary) else []


def _observed_mask(observation: object, path: Keys) -> object:
    try:
        return get(observation, path)
    except (LookupError, TypeError):  # the observation's own check reports that
        return ABSENT


def _all_legal(mask: object) -> object:
    if isinstance(mask, Mapping):
        return {key: _all_legal(part) for key, part in mask.items()}
    if isinstance(mask, tuple):
        return tuple(map(_all_legal, mask))
    return None if mask is None else restored(mask, None, np.ones_like(unmasked(mask)))
