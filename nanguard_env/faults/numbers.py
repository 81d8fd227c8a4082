"""Finding faults in one numeric field: a cheap screen, and the careful look behind it."""

import dataclasses
import functools
import math
import struct
import sys
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from numpy import ndarray

from ..options import FLOAT32_MAX, FillValues, Options, for_field
from ..spaces import healthy_range
from ..values import (
    NONE,
    Form,
    Packed,
    as_numbers,
    describe,
    is_torch,
    number_or_nan,
    pack,
    quietly,
    unpack,
    vdot,
    widen,
)
from ..values.tensors import restored
from .fault import Fault, Kind
from .scale import FLOOR, MAX_DECLARED, Scale, Scales

Bound = np.ndarray | float
_SMALL = 200  # elements up to which reading exponent bytes beats a dot product
_FLOATS = {np.dtype(name) for name in ("f2", "f4", "f8")}
_INTEGERS = [np.dtype(name) for name in ("?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8")]
_INFINITIES = {"posinf": np.inf, "neginf": -np.inf}
_INT_FORMS: dict[type, Form] = {int: ("python", "q"), np.int64: ("scalar", "<i8", ())}
_pack_int = struct.Struct("<q").pack


def first_bad(name: str, array: np.ndarray, low: Bound, high: Bound) -> list[Fault]:
    """The gravest kind of fault in the array, at the first element that has it."""
    tests: dict[Kind, np.ndarray] = {"nan": np.isnan(array), "inf": np.isinf(array)}
    tests["magnitude"] = (array < low) | (array > high)
    for kind, bad in tests.items():
        if bad.any():
            index = tuple(map(int, np.unravel_index(bad.argmax(), bad.shape)))
            detail = f"{array[index]:g}"
            if kind == "magnitude":
                limit = np.broadcast_to(high if array[index] > 0 else low, bad.shape)[index]
                detail += f", beyond {limit:g}"
            return [Fault(kind, name, index, detail)]
    return []


def roomy_limit(size: float) -> float:
    """A round `max_magnitude` that leaves room for values of this size."""
    return 10.0 ** min(math.ceil(math.log10(size)) + 1, 38)


def size_and_limit(fault: Fault) -> tuple[float, float]:
    """Those of a value that was too large, or an outlier."""
    value, _, limit = fault.detail.partition(", beyond ")
    return abs(float(value)), abs(float(limit))


def allowing_limit(fault: Fault) -> float | None:
    """Such a limit for the env's large value, if there is one."""
    if fault.kind != "magnitude" or fault.side != "env":
        return None
    size, _ = size_and_limit(fault)
    return roomy_limit(size) if size < 1e38 else None


def filled(array: np.ndarray, fill: FillValues) -> np.ndarray:
    """The array with its expected non-finite values replaced; itself, if it has none."""
    if array.dtype.kind != "f" or math.isfinite(vdot(array, array)):
        return array
    for key, value in fill.items():
        found = np.isnan(array) if key == "nan" else array == _INFINITIES[key]
        if b"\1" in found.tobytes():  # which is quicker than any()
            array = array.copy()
            array[found] = _cast(value, array.dtype)
    return array


@functools.lru_cache(maxsize=64)
@quietly
def _cast(value: float, dtype: np.dtype) -> Any:
    return dtype.type(value)


class NumbersCheck:
    """A Box, Discrete, MultiDiscrete or MultiBinary field; with `lead`, a batch of them."""

    def __init__(
        self,
        space: Space,
        name: str,
        options: Options,
        lead: tuple[int, ...] = (),
        scales: Scales | None = None,
    ) -> None:
        """With `scales`, a Box of floats finds outliers too."""
        self.name, self._space = name, space
        self._shape = (*lead, *(space.shape or ()))
        self._size = int(np.prod(self._shape))
        self._fill = for_field(options.fill or {}, name, None)
        self._low, self._high = np.array(-FLOAT32_MAX), np.array(FLOAT32_MAX)
        if isinstance(space, spaces.Box):
            self._low, self._high = healthy_range(space, options.max_magnitude, name)
        self._limit = float(np.minimum(-self._low, self._high).min(initial=FLOAT32_MAX))
        self._latest = NONE  # that the screen let through
        self._scale: Scale | None = None
        self._repairs_outliers = options.on_outlier == "repair"
        self._set_screen(math.inf)
        if scales is not None and isinstance(space, spaces.Box) and space.low.dtype.kind == "f":
            declared = np.array(healthy_range(space, 0.0, name))  # its sides have one shape
            self._declared = np.where(np.abs(declared) < MAX_DECLARED, declared, 0.0)
            self._scale = scales.setdefault(name, Scale(name == "reward", space.low.dtype))
            self._scale.steer(self._size, self._set_screen)

    def _set_screen(self, limit: float) -> None:
        self._usual_size = limit
        self.screen_limit = limit = min(limit, self._limit)
        # The margin absorbs rounding in the sum. Squares near a tiny limit would underflow.
        self._square_limit = limit * limit / 2 if limit >= 0.01 else 0.0
        self._int_limit = math.floor(min(limit, 2**62)) if not self._shape else -1
        # For each dtype: the form, where the top bytes are and their table, and a limit for vdot.
        self._lanes: dict[np.dtype, tuple[Form, slice | None, bytes, Any]] = {}
        for dtype in _FLOATS:
            first = dtype.itemsize - 1 if sys.byteorder == "little" else 0
            top_bytes = slice(first, None, dtype.itemsize) if self._size <= _SMALL else None
            with np.errstate(under="ignore"):
                most = dtype.type(min(self._square_limit, float(np.finfo(dtype).max)))
            form = "array", dtype.str, self._shape
            self._lanes[dtype] = form, top_bytes, _top_byte_table(dtype, limit), most
        for dtype in _INTEGERS:
            if 256**dtype.itemsize <= limit:  # no value of this dtype can be a fault
                self._lanes[dtype] = ("array", dtype.str, self._shape), slice(0), bytes(256), 0

    def screen(self, value: Any) -> Packed | None:
        """A packed copy of a value that is surely healthy. None means: look carefully."""
        if type(value) is ndarray:
            lane = self._lanes.get(value.dtype)
            if lane is not None and value.shape == self._shape:
                form, top_bytes, table, most = lane
                data = value.tobytes()
                if (top_bytes is not None and data[top_bytes].translate(table).isascii()) or (
                    vdot(value, value) < most
                ):
                    self._latest = packed = form, data
                    return packed
        elif type(value) in _INT_FORMS and -self._int_limit <= value <= self._int_limit:
            return _INT_FORMS[type(value)], _pack_int(value)
        array = as_numbers(value)
        if array is None or array.size != self._size:
            return None
        if not self._is_usual(array):
            return None
        self._latest = pack(array if is_torch(value) else value)  # which spares a second read
        return self._latest

    def _is_usual(self, array: np.ndarray) -> bool:
        if array.dtype.kind != "f":
            if 256**array.itemsize <= self.screen_limit:
                return True
            array = array.astype(np.float64)
        elif array.dtype not in _FLOATS:
            array = widen(array)
        if float(vdot(array, array)) < self._square_limit:
            return True
        largest = _largest(array)
        if largest <= self.screen_limit:
            return True
        # Some elements may have bounds that allow them more than the screen's one limit.
        return largest <= self._usual_size and self.is_in_range(array.reshape(self._shape)).all()

    def is_in_range(self, array: np.ndarray) -> Any:
        """Which of its elements are no faults."""
        return _within(widen(array), self._low, self._high)

    def note_passed(self, value: Packed) -> None:
        """For the latest value that another screen has let through, within `screen_limit`."""
        self._latest = value

    def admits(self, largest: float) -> bool:
        """The screen for a value of which only the largest magnitude is known."""
        return largest <= self._limit and (self._scale is None or self._scale.admits(largest))

    def known_size(self) -> float:
        """The magnitude up to which `admits` need not be asked."""
        return self._limit if self._scale is None else min(self._limit, self._scale.known_size())

    def has_room_for(self, shape: tuple[int, ...]) -> bool:
        """Whether an array of this shape has the right rows, and the right number of elements."""
        if shape == self._shape:
            return self._size > 0
        return shape[:1] == self._shape[:1] and 0 < math.prod(shape) == self._size

    def fill(self, value: object) -> object:
        """The value with the option `fill` applied; itself, if that changes nothing."""
        if not self._fill:
            return value
        array = value if type(value) is ndarray else as_numbers(value)
        if array is None:
            return value
        result = filled(array, self._fill)
        if result is array:
            return value
        return result if array is value else restored(value, None, result)

    def faults(self, value: object) -> list[Fault]:
        """The careful look."""
        array = self.shaped(value)
        if array is not None:
            return first_bad(self.name, array, self._low, self._high) or self._outliers(array)
        array = as_numbers(value)
        found = f"shape {array.shape}" if array is not None else describe(value)
        detail = f"expected numbers of shape {self._shape}, got {found}"
        return [Fault("malformed", self.name, detail=detail)]

    def bad_rows(self, batch: object) -> np.ndarray | None:
        """Which rows have a fault or an outlier; None if the batch as a whole is malformed."""
        array = self.shaped(batch)
        if array is None:
            raw = np.asarray(batch, dtype=object)  # such as rewards with one None among them
            if raw.shape != self._shape:
                return None
            array = np.vectorize(number_or_nan, otypes=[float])(raw)
        healthy = _within(array, self._low, self._high)
        if self._scale is not None:
            healthy &= _within(array, *self._usual_range(self._scale))
            self._scale.learn(array[healthy])
        return np.logical_not(healthy.reshape(len(array), -1).all(axis=1))

    def repair(self, value: object, last_good: object) -> object:
        """The value with each bad element taken from `last_good`, in the space's dtype."""
        array, good = self.shaped(value), np.asarray(last_good).reshape(self._shape)
        if array is not None:
            healthy = _within(array, self._low, self._high)
            if self._scale is not None and self._repairs_outliers:
                healthy &= _within(array, *self._usual_range(self._scale))
            if healthy.all():
                return value
            good = np.where(healthy, array, good)
        good = good.astype(self._space.dtype)
        return good[()] if isinstance(self._space, spaces.Discrete) else good

    def blank(self) -> object:
        """A value of the space, for when there is no good one to hold."""
        space = self._space
        if isinstance(space, spaces.Box):
            return np.asarray(np.clip(np.zeros_like(space.low), space.low, space.high))
        return np.zeros(self._shape, space.dtype) + getattr(space, "start", 0)

    def fits(self, value: object) -> bool:
        """Whether it has the right number of elements, whatever those are."""
        array = as_numbers(value)
        return array is not None and array.size == self._size

    def shaped(self, value: object) -> np.ndarray | None:
        """The value as float64 in the field's shape, if it fits."""
        array = as_numbers(value)
        if array is None or array.size != self._size:
            return None
        return widen(array).reshape(self._shape)

    def _outliers(self, array: np.ndarray) -> list[Fault]:
        if self._scale is None:
            return []
        is_small = _largest(array) <= FLOOR
        found = [] if is_small else first_bad(self.name, array, *self._usual_range(self._scale))
        if not found:
            self._scale.learn(array)
        return [dataclasses.replace(fault, kind="outlier") for fault in found]

    def _usual_range(self, scale: Scale) -> tuple[np.ndarray, np.ndarray]:
        # A value that has grown step by step may have passed the screen until now.
        if (latest := self.shaped(unpack(self._latest))) is not None:
            scale.learn(latest)
        self._latest, (low, high) = NONE, scale.limits()
        return np.minimum(low, self._declared[0]), np.maximum(high, self._declared[1])


def _largest(array: np.ndarray) -> float:
    return float(np.abs(array).max(initial=0))


def _within(array: np.ndarray, low: Bound, high: Bound) -> np.ndarray:
    return np.asarray((array >= low) & (array <= high))


@functools.lru_cache(maxsize=256)
def _top_byte_table(dtype: np.dtype, limit: float) -> bytes:
    """Maps a float's top byte to 0 if every float that starts with it is within the limit.

    That byte holds the sign and the leading bits of the exponent, so it rules out NaN, infinity
    and large values at once. The other bytes map to 255, which `isascii` then finds.
    """
    bits = 8 * dtype.itemsize - 8
    largest = np.array([((top + 1) << bits) - 1 for top in range(256)], f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        safe = np.abs(widen(largest.view(dtype))) <= limit
    return np.where(safe, 0, 255).astype(np.uint8).tobytes()
