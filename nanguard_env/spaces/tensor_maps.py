"""The maps of actions and the clip of observations, for tensors. They read nothing."""

from typing import Any

import array_api_compat
import numpy as np
from gymnasium import Space, spaces

from ..options import Options, for_field
from ..values import beside, copy_of, library_of
from .fields import Path, boxes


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
        return library_of(array).clip(array, *self.beside(array))


class TensorActions:
    """Into `space`, whose bounds are finite.

    Whether an action is bad is only read after the step, so the env gets 0 for what is not finite.
    """

    def __init__(self, space: Space, options: Options) -> None:
        self._boxes = {
            path: _BoxMap(name, box, options) for name, path, box in boxes(space, "action")
        }

    def __call__(self, path: Path, action: Any) -> tuple[Any, Any]:
        """One field's action for the env, and a copy to keep."""
        if path in self._boxes:
            return self._boxes[path](action)
        kept = copy_of(action)
        return library_of(action).nan_to_num(action, nan=0.0, posinf=0.0, neginf=0.0), kept


class _BoxMap:
    def __init__(self, name: str, box: spaces.Box, options: Options) -> None:
        self._bounds, self._rescales = TensorBounds(box.low, box.high), options.normalize_actions
        self._is_centred = bool((box.low.astype(float) == -box.high.astype(float)).all())
        self._integer = None if box.low.dtype.kind == "f" else box.low.dtype.name
        own = for_field(options.fill or {}, name, {})
        self._fill = {"nan": 0.0, "posinf": 0.0, "neginf": 0.0, **own}
        self._floats: set[object] = set()

    def __call__(self, action: Any) -> tuple[Any, Any]:
        library = library_of(action)
        if action.dtype not in self._floats:
            action = self._as_floats(action)
        kept = library.nan_to_num(action, **self._fill)
        low, high = self._bounds.beside(kept)
        if not self._rescales:
            mapped = library.clip(kept, low, high)
        elif self._is_centred:
            mapped = library.clip(kept, -1, 1) * high
        else:  # in this form the ends land exactly on the bounds
            share = library.clip(kept, -1, 1) / 2 + 0.5
            mapped = library.clip(low * (1 - share) + high * share, low, high)
        if self._integer:
            xp = array_api_compat.array_namespace(mapped)
            mapped = xp.astype(xp.round(mapped), getattr(xp, self._integer))
        return mapped, kept.detach() if getattr(kept, "requires_grad", False) else kept

    def _as_floats(self, action: Any) -> Any:
        xp = array_api_compat.array_namespace(action)
        if not xp.isdtype(action.dtype, "real floating"):
            return xp.astype(action, xp.float32)
        self._floats.add(action.dtype)
        return action
