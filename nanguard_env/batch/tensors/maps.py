"""The maps of actions and the clip of observations, for tensors. They read nothing."""

import sys
from typing import Any

import array_api_compat
import numpy as np
from gymnasium import Space, spaces

from ...options import Options, for_field
from ...spaces.fields import Keys, boxes
from ...values.tensors import beside, library_of, with_array

_ZEROS = {"nan": 0.0, "posinf": 0.0, "neginf": 0.0}
_UNFILLED = {"nan": np.nan, "posinf": np.inf, "neginf": -np.inf}


class TensorBounds:
    """A low and a high side, in the dtype and on the device of whatever they are used with."""

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        self._low, self._high = low, high
        self._cache: dict[tuple[object, object], tuple[Any, Any]] = {}

    def beside(self, array: Any) -> tuple[Any, Any]:
        key = array.dtype, getattr(array, "device", None)
        if key not in self._cache:
            most = float(array_api_compat.array_namespace(array).finfo(array.dtype).max)
            low, high = (side.astype(float).clip(-most, most) for side in (self._low, self._high))
            if low.min() == low.max() and high.min() == high.max():  # numbers are quicker
                self._cache[key] = float(low.min()), float(high.min())
            else:
                self._cache[key] = beside(array, low, array.dtype), beside(array, high, array.dtype)
        return self._cache[key]

    def clip(self, array: Any) -> Any:
        array = _as_floats(array)
        return library_of(array).clip(array, *self.beside(array))


class TensorFill:
    """The option `fill`, for the fields of one value."""

    def __init__(self, space: Space, root: str, options: Options) -> None:
        fills = (
            (path, for_field(options.fill or {}, name, {})) for name, path, _ in boxes(space, root)
        )
        self.plan = {path: _UNFILLED | values for path, values in fills if values}

    def apply(self, path: Keys, array: Any) -> Any:
        """A new array, if that field has a fill."""
        if path not in self.plan or not _is_of_floats(array):
            return array
        return library_of(array).nan_to_num(array, **self.plan[path])


class TensorActions:
    """Into `space`, whose bounds are finite.

    Whether an action is bad is only read after the step, so the env gets 0 for what is not finite.
    """

    def __init__(self, space: Space, options: Options) -> None:
        found = boxes(space, "action")
        self._keeps = options.keeps_actions and not options.fill
        self._boxes = {path: _BoxMap(name, box, options) for name, path, box in found}

    def map(self, actions: Any, arrays: dict[Keys, Any]) -> Any:
        """The actions for the env, in new arrays."""
        for path, array in () if self._keeps else arrays.items():
            box = self._boxes.get(path)
            array = box.map(array) if box else library_of(array).nan_to_num(array, **_ZEROS)
            actions = with_array(actions, path, array) if path else array
        return actions


class _BoxMap:
    def __init__(self, name: str, box: spaces.Box, options: Options) -> None:
        self._bounds, self._rescales = TensorBounds(box.low, box.high), options.normalize_actions
        self._is_centred = bool((box.low.astype(float) == -box.high.astype(float)).all())
        self._integer = None if box.low.dtype.kind == "f" else box.low.dtype.name
        self._fill = {**_ZEROS, **for_field(options.fill or {}, name, {})}
        self._latest: tuple[object, Any, Any, Any] = None, None, None, None

    def map(self, action: Any) -> Any:
        kind, library, low, high = self._latest
        if kind != (type(action), action.dtype, getattr(action, "device", None)):
            action = _as_floats(action)
            library, (low, high) = library_of(action).__name__, self._bounds.beside(action)
            kind = type(action), action.dtype, getattr(action, "device", None)
            self._latest = kind, library, low, high
        library = sys.modules[library]  # a module cannot be pickled
        finite = library.nan_to_num(action, **self._fill)
        if not self._rescales:
            mapped = _clip_own(finite, low, high)
        elif self._is_centred:
            mapped = _clip_own(finite, -1, 1) * high
        else:  # in this form the ends land exactly on the bounds
            share = _clip_own(finite, -1, 1) / 2 + 0.5
            mapped = _clip_own(low * (1 - share) + high * share, low, high)
        if self._integer:
            xp = array_api_compat.array_namespace(mapped)
            mapped = xp.astype(xp.round(mapped), getattr(xp, self._integer))
        return mapped


def _clip_own(array: Any, low: Any, high: Any) -> Any:
    """In place where that is possible, since new memory is slow to fill."""
    return array.clamp_(low, high) if hasattr(array, "clamp_") else array.clip(low, high)


def _as_floats(array: Any) -> Any:
    xp = array_api_compat.array_namespace(array)
    return array if _is_of_floats(array) else xp.astype(array, xp.float32)


def _is_of_floats(array: Any) -> bool:
    return array_api_compat.array_namespace(array).isdtype(array.dtype, "real floating")
