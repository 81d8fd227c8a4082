"""Copies of a batch's latest values, which stay on their device until a fault needs them."""

import sys
from collections import deque
from typing import Any, cast

import numpy as np

from ...values import is_torch
from ...values.packed import Packed


class DeviceCopy:
    """The arrays of one value, by path. It stands in for the bytes of a packed value."""

    def __init__(self, model: dict[Any, Any]) -> None:
        self.arrays = {path: _room_for(array) for path, array in model.items()}
        self.packed: Packed = ("device",), cast(bytes, self)  # only `batch_of` reads it
        self._size = sum(array.nbytes for array in model.values())

    def __len__(self) -> int:
        return self._size

    def put(self, path: object, array: Any) -> None:
        if hasattr(array, "copy_"):
            self.arrays[path].copy_(array.detach() if array.requires_grad else array)
        else:  # JAX's never change
            self.arrays[path] = array.copy() if isinstance(array, np.ndarray) else array


class Ring:
    """Room for values like the model. It is used over again, as new memory is slow to fill."""

    def __init__(self, model: dict[Any, Any]) -> None:
        self.free = DeviceCopy(model)
        self._used: deque[DeviceCopy] = deque()

    def keep(self, count: int) -> None:
        """Keep what has been put into `free`, among the latest `count` values."""
        used = self._used
        used.append(self.free)
        self.free = used.popleft() if len(used) > count else DeviceCopy(self.free.arrays)


def _room_for(array: Any) -> Any:
    if not is_torch(array):
        return array
    with sys.modules["torch"].inference_mode(False):  # or it could be written nowhere else
        return array.new_empty(array.shape)
