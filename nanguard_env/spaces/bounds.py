"""Which bounds are real, and finite ones for the rest."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..options import (
    FLOAT32_MAX,
    MAX_MAGNITUDE,
    ActionBounds,
    Bounds,
    Magnitude,
    Options,
    for_field,
)
from ..values import quietly, unmasked
from ..values.tensors import restored
from .fields import boxes, get, map_boxes, replace

Sides = tuple[np.ndarray, np.ndarray]
_NEARLY_INFINITE = 1e37  # takes in finfo(float32).max / 2 and / 10, which people also write
_HUGE_ACTION = 1e6  # rescaling to this has been seen to cut PPO's return by three quarters


def real_bounds(box: spaces.Box) -> Sides:
    """The bounds as float64, with infinity for each that only stands in for it."""
    low, high = _compact_real_bounds(box)
    return np.broadcast_to(low, box.shape), np.broadcast_to(high, box.shape)


def _compact_real_bounds(box: spaces.Box) -> Sides:
    low, high = _compact(box.low).astype(np.float64), _compact(box.high).astype(np.float64)
    if box.low.dtype.kind == "f":
        extreme = min(_NEARLY_INFINITE, float(np.finfo(box.low.dtype).max))
    else:  # the extremes of a narrow integer are real: 255 in an image
        extreme = np.iinfo(box.low.dtype).max / 2 if box.low.itemsize >= 4 else np.inf
    low = np.where(_compact(box.bounded_below) & (low > -extreme), low, -np.inf)
    return low, np.where(_compact(box.bounded_above) & (high < extreme), high, np.inf)


def _compact(side: np.ndarray) -> np.ndarray:
    """One slice of each axis along which it is constant. An image has millions of like bounds."""
    side = np.asarray(side)
    for axis in range(side.ndim):
        first = side[(slice(None),) * axis + (slice(1),)]
        side = first if (side == first).all() else side
    return side


def is_unbounded(box: spaces.Box) -> bool:
    """Whether any element lacks a real bound."""
    return not all(np.isfinite(side).all() for side in _compact_real_bounds(box))


def is_huge(box: spaces.Box) -> bool:
    """Whether an action has finite bounds that are too wide to be meant."""
    return bool(np.any(_huge_sides(box)))


def unchosen_huge_fields(space: Space, action_bounds: ActionBounds) -> str:
    """The fields of an action space that are huge, and that `action_bounds` says nothing about."""
    left = (
        one for one in boxes(space, "action") if for_field(action_bounds, one[0], "auto") == "auto"
    )
    return ", ".join(f"{n} ([{_brief(b.low)}, {_brief(b.high)}])" for n, _, b in left if is_huge(b))


def healthy_range(box: spaces.Box, max_magnitude: Magnitude, name: str) -> Sides:
    """The range outside which a value is a fault: the limit, widened by real bounds.

    Its sides broadcast to the shape of the Box.
    """
    limit = for_field(max_magnitude, name, MAX_MAGNITUDE)
    ceiling = min(FLOAT32_MAX, _dtype_range(box)[1]) if box.low.dtype.kind == "f" else FLOAT32_MAX
    sides = np.broadcast_arrays(*_compact_real_bounds(box))
    declared = np.nan_to_num(sides, posinf=0.0, neginf=0.0)
    limit = min(limit, ceiling)
    return declared.min(axis=0).clip(-ceiling, -limit), declared.max(axis=0).clip(limit, ceiling)


def finite_action_space(space: Space, options: Options) -> tuple[Space, str]:
    """The space with finite bounds, and a description of any that were chosen automatically."""
    chosen = []

    def clamp(name: str, box: spaces.Box) -> spaces.Box:
        wanted = for_field(options.action_bounds, name, "auto")
        if wanted != "auto" and (is_unbounded(box) or is_huge(box)):
            return _with_bounds(_opened(box), wanted, f"action_bounds for {name}")
        if not is_unbounded(box):
            return box
        low, high = real_bounds(box)
        auto = np.where(high < np.inf, high - 2, -1), np.where(low > -np.inf, low + 2, 1)
        clamped = _with_bounds(box, auto, name)
        chosen.append(f"{name} to [{_brief(clamped.low)}, {_brief(clamped.high)}]")
        return clamped

    return space if options.keeps_actions else map_boxes(space, "action", clamp), "; ".join(chosen)


def finite_observation_space(space: Space, options: Options) -> Space:
    """The space with finite bounds for its floats."""

    def clamp(name: str, box: spaces.Box) -> spaces.Box:
        wanted = for_field(options.observation_bounds, name, "auto")
        if wanted == "keep" or box.low.dtype.kind != "f" or not is_unbounded(box):
            return box
        if wanted == "auto":
            wanted = healthy_range(box, options.max_magnitude, name)
        return _with_bounds(box, wanted, f"observation_bounds for {name}")

    return map_boxes(space, "observation", clamp)


class ObservationClip:
    """Clips to the bounds that `finite` adds to `declared`. Declared bounds are not enforced.

    `checked` is the `max_magnitude` of a check that runs first, if there is one. It leaves
    nothing to clip in a field whose new bounds enclose all that the check lets through.
    """

    @quietly
    def __init__(self, declared: Space, finite: Space, checked: Magnitude | None = None) -> None:
        self.plan = []
        for name, path, box in boxes(declared, "observation"):
            clamped = get(finite, path)
            if clamped is box:
                continue
            real_low, real_high = real_bounds(box)
            low = np.where(np.isinf(real_low), clamped.low, -np.inf).astype(box.dtype)
            high = np.where(np.isinf(real_high), clamped.high, np.inf).astype(box.dtype)
            if checked is not None:
                least, most = (side.astype(box.dtype) for side in healthy_range(box, checked, name))
                if (low <= least).all() and (high >= most).all():
                    continue
            self.plan.append((path, low, high))

    def __call__(self, observation: object) -> Any:
        for path, low, high in self.plan:
            leaf = unmasked(own := get(observation, path))
            if leaf.size == low.size and leaf.ndim <= low.ndim:
                leaf = leaf.reshape(low.shape)
            clipped = np.asarray(np.minimum(np.maximum(leaf, low), high))
            clipped = clipped if own is leaf else restored(own, None, clipped)
            observation = replace(observation, path, clipped)
        return observation


def _huge_sides(box: spaces.Box) -> Sides:
    low, high = real_bounds(box)
    is_wide = (high - low >= 2 * _HUGE_ACTION) & np.isfinite(high - low)
    return is_wide & (low <= -_HUGE_ACTION), is_wide & (high >= _HUGE_ACTION)


def _opened(box: spaces.Box) -> spaces.Box:
    """A copy in which the huge bounds count as none."""
    opened, (huge_low, huge_high) = copy.copy(box), _huge_sides(box)
    opened.bounded_below = box.bounded_below & ~huge_low
    opened.bounded_above = box.bounded_above & ~huge_high
    return opened


@quietly
def _with_bounds(box: spaces.Box, wanted: Bounds, label: str) -> spaces.Box:
    """The Box with `wanted` in place of each bound that is not real."""
    try:
        low, high = (np.broadcast_to(np.asarray(side, float), box.shape) for side in wanted)
    except ValueError:
        raise ValueError(f"{label} must be numbers, or arrays of shape {box.shape}.") from None
    if box.low.dtype.kind != "f":
        low, high = np.ceil(low), np.floor(high)
    sides = []
    for new, real, old in zip((low, high), real_bounds(box), (box.low, box.high), strict=True):
        missing = np.isinf(real)
        if not np.isfinite(new[missing]).all():
            raise ValueError(f"{label} must be finite where the space has no bound.")
        sides.append(np.where(missing, np.clip(new, *_dtype_range(box)).astype(box.dtype), old))
    if (sides[0] > sides[1]).any():
        raise ValueError(
            f"{label} leaves low above high: with the bounds that the space declares, "
            f"low is {_brief(sides[0])} and high is {_brief(sides[1])}."
        )
    return spaces.Box(sides[0], sides[1], box.shape, box.low.dtype.type)


def _dtype_range(box: spaces.Box) -> tuple[float, float]:
    if box.low.dtype.kind == "f":
        return float(np.finfo(box.low.dtype).min), float(np.finfo(box.low.dtype).max)
    limits = np.iinfo(box.low.dtype)
    return float(limits.min), np.nextafter(float(limits.max) + 1, 0)


def _brief(side: np.ndarray) -> str:
    same = (side == side.flat[0]).all()
    return f"{side.flat[0]:g}" if same else np.array2string(side, threshold=8, separator=", ")
