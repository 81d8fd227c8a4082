"""What a healthy step needs of tensors: one read from the device, and copies that stay there."""

import functools
import sys
from typing import Any, cast

import array_api_compat
import numpy as np

from .packed import Packed
from .tensors import is_torch, on_host


def read(measured: list[Any], copied: list[Any]) -> tuple[list[float], list[np.ndarray]]:
    """The largest magnitude in each array that is `measured`, and each that is `copied`.

    That magnitude is not finite if any element is not.
    """
    if is_torch(measured[0]):
        try:
            return _read_torch(sys.modules["torch"], measured, copied)
        except (AttributeError, RuntimeError, TypeError):  # they are not all on one device
            pass
    found = list(map(_largest, measured)), copied
    sizes, copies = on_host(sys.modules["jax"].device_get(found) if "jax" in sys.modules else found)
    return list(map(float, sizes)), copies


def _read_torch(torch: Any, measured: list[Any], copied: list[Any]) -> tuple[list, list]:
    ends = torch.stack([end for tensor in measured for end in tensor.aminmax()])
    flat = [(one.float() if one.dtype is torch.bfloat16 else one) for one in (ends, *copied)]
    # As bytes, they can be joined whatever their dtypes.
    data = torch.cat([one.ravel().view(torch.uint8) for one in flat]).numpy(force=True)
    copies, start = [], 0
    for one in flat:
        copies.append(np.ndarray(one.shape, _numpy_dtype(one.dtype), data, start))
        start += copies[-1].nbytes
    sides = copies[0].tolist()  # both are NaN if either is
    return [max(-low, high) for low, high in zip(sides[::2], sides[1::2], strict=True)], copies[1:]


@functools.cache
def _numpy_dtype(dtype: object) -> np.dtype:
    return np.dtype(str(dtype).removeprefix("torch."))


def _largest(array: Any) -> Any:
    xp = array_api_compat.array_namespace(array)
    array = array if xp.isdtype(array.dtype, "real floating") else xp.astype(array, xp.float32)
    return xp.max(xp.where(xp.isnan(array), xp.inf, xp.abs(array)))


def copy_of(array: Any) -> Any:
    """One that the env cannot write to, on the same device."""
    if is_torch(array):
        return (array.detach() if array.requires_grad else array).clone()
    return array.copy() if isinstance(array, np.ndarray) else array


class Held:
    """Copies of a value's arrays, by path. They stand in for a packed value's bytes."""

    def __init__(self, arrays: dict[Any, Any]) -> None:
        self.arrays = arrays

    def __len__(self) -> int:
        return sum([array.nbytes for array in self.arrays.values()])


def hold(arrays: dict[Any, Any]) -> Packed:
    """These copies, in the place of a packed value. Only `spaces.batch_of` reads them."""
    return ("held",), cast(bytes, Held(arrays))
