"""Maps from the action that a policy sends to the one that the env receives."""

import functools
import math
from collections.abc import Callable
from operator import methodcaller
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy import add, maximum, minimum, multiply, ndarray

from ..errors import NanGuardError
from ..values import FLOAT_ERRORS, Packed, quietly, unmasked, vdot
from ..values.bits import bit_test
from .fields import Keys, get, map_boxes, replace, walk
from .units import UnitsWatch

ActionMap = Callable[[Any], Any]

_FLOAT32 = np.dtype("<f4")
_SMALL = 128  # elements up to which testing the range as one integer beats clipping
_from_bytes = int.from_bytes


def unit_action_space(space: Space) -> Space:
    """The space with every Box as float32 in [-1, 1].

    A new Box keeps the env's bounds as plain arrays, so a model that is saved with it has them.
    """

    def to_unit(name: str, box: spaces.Box) -> spaces.Box:
        if box.dtype == _FLOAT32 and (box.low == -1).all() and (box.high == 1).all():
            return box
        unit = spaces.Box(-1, 1, box.shape, np.float32)
        vars(unit).update(env_low=box.low.copy(), env_high=box.high.copy())
        return unit

    return map_boxes(space, "action", to_unit)


def action_map(space: Space, normalize: bool, lead: tuple[int, ...] = ()) -> ActionMap:
    """A function into `space`, whose bounds are finite. With `lead`, it maps a batch.

    It returns new arrays, so an env that writes to its action cannot change the caller's.
    """
    plan: list[tuple[Keys, ActionMap]] = []
    for name, path, leaf in walk(space, "action"):
        if isinstance(leaf, spaces.Box):
            shape = (*lead, *leaf.shape)
            low, high = (np.broadcast_to(side, shape).copy() for side in (leaf.low, leaf.high))
            box = spaces.Box(low, high, shape, low.dtype.type)
            plan.append((path, Rescale(name, box, leaf) if normalize else _Clip(name, box).apply))
        elif isinstance(leaf, spaces.MultiDiscrete | spaces.MultiBinary):
            plan.append((path, _copy))
    if not plan:
        return unchanged
    return functools.partial(_map_fields, plan) if plan[0][0] else plan[0][1]


def unchanged(action: object) -> object:
    """The map of a space that needs none."""
    return action


def _copy(action: object) -> object:
    return action.copy() if isinstance(action, (np.ndarray, list)) else action


def _map_fields(plan: list[tuple[Keys, ActionMap]], action: object) -> object:
    for path, convert in plan:
        action = replace(action, path, convert(get(action, path)))
    return action


class _Clip:
    def __init__(self, name: str, box: spaces.Box) -> None:
        self._name, self._low, self._high = name, box.low, box.high

    def apply(self, action: Any) -> np.ndarray:
        low, high = self._low, self._high
        action = unmasked(action).reshape(low.shape)
        if low.dtype.kind != "f" and action.dtype.kind == "f":
            action = np.rint(action)
        clipped = minimum(maximum(action, low), high)
        if math.isnan(vdot(clipped, clipped)):
            raise NanGuardError(f"The policy sent NaN in {self._name}, which no bound can clip.")
        if clipped.dtype == low.dtype:
            return np.asarray(clipped)
        try:
            cast = clipped.astype(low.dtype)
        except FLOAT_ERRORS:
            cast = quietly(clipped.astype)(low.dtype)
        return np.asarray(minimum(maximum(cast, low), high))


class _ScaleAndShift:
    def __init__(self, half: np.ndarray, middle: np.ndarray, dtype: np.dtype | None) -> None:
        scratch = np.empty((2, *half.shape), np.result_type(half, _FLOAT32))
        self._arrays: Any = half, middle, dtype, *scratch

    def apply(self, action: np.ndarray) -> np.ndarray:
        # NumPy is much quicker in one dtype, and when it writes to an array that is no input.
        half, middle, dtype, first, second = self._arrays
        first[...] = action
        return add(multiply(first, half, second), middle, first).astype(dtype)


class Rescale:
    """[-1, 1] to a Box. The ends land exactly on its bounds, and nothing lands outside them.

    For a batch, `row` is the Box of one sub-env.
    """

    def __init__(self, name: str, box: spaces.Box, row: spaces.Box) -> None:
        self._box, self._units = box, UnitsWatch(name, row)
        self._to_unit = _Clip(name, spaces.Box(-1, 1, box.shape, np.float32)).apply
        self._to_box = _Clip(name, box).apply
        self._small = self._screened = box.shape if box.low.size <= _SMALL else None
        self._test = bit_test([(_FLOAT32, min(box.low.size, _SMALL), 1.0)])
        self._form = "array", _FLOAT32.str, box.shape
        self.convert = self._cheapest_exact_map()

    def __call__(self, action: Any) -> np.ndarray:
        if self._screened is None or not self.screen(action):
            sent, action, units = action, self._to_unit(action), self._units
            if units.is_needed:
                units.see(sent)
                self._screened = None if units.samples else self._small  # it must see them all
        try:
            return self.convert(action)
        except FLOAT_ERRORS:
            return quietly(self.convert)(action)

    @property
    def half_range(self) -> np.ndarray:
        return self._box.high.astype(float) / 2 - self._box.low.astype(float) / 2

    def screen(self, value: object) -> Packed | None:
        """A packed copy of an action that is surely ready for `convert`, and so is healthy."""
        if type(value) is ndarray and value.dtype == _FLOAT32 and value.shape == self._screened:
            data, (magnitudes, carry, alarms) = value.tobytes(), self._test
            if not ((_from_bytes(data, "little") & magnitudes) + carry) & alarms:
                return self._form, data
        return None

    @quietly
    def _cheapest_exact_map(self) -> Callable[[np.ndarray], np.ndarray]:
        """Rounding keeps order, so a map that hits both bounds needs no clip in between."""
        box = self._box
        if box.low.dtype.kind != "f" or not box.shape:
            return self._interpolate
        low, high = box.low.astype(np.float64), box.high.astype(np.float64)
        ones = np.ones(box.shape, np.float32)
        half, middle = high / 2 - low / 2, high / 2 + low / 2
        copy: Any = ndarray.__copy__ if box.dtype == _FLOAT32 else methodcaller("astype", box.dtype)
        for convert in (
            copy,
            functools.partial(multiply, half.astype(box.dtype)),
            _ScaleAndShift(half.astype(box.dtype), middle.astype(box.dtype), box.dtype).apply,
            _ScaleAndShift(half, middle, box.dtype).apply,
        ):
            ends = convert(-ones), convert(ones)
            if ends[0].dtype == box.dtype and np.array_equal(ends, (box.low, box.high)):
                return convert
        return self._interpolate

    def _interpolate(self, action: np.ndarray) -> np.ndarray:
        low, high = self._box.low, self._box.high
        share = action.astype(np.float64) / 2 + 0.5
        inside = self._to_box(low.astype(float) * (1 - share) + high.astype(float) * share)
        return np.where(action == -1, low, np.where(action == 1, high, inside))
