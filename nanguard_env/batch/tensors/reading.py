"""Bringing all that a healthy step needs to the host, in one read from the device."""

import struct
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import array_api_compat
import numpy as np

from ...values import is_torch
from ...values.tensors import on_host

Reading = tuple[Sequence[float], list[np.ndarray]]
_MAX_LAYOUTS = 64


def layout_of(array: Any) -> tuple[object, ...]:
    """Its shape, dtype and device. A script may move its actions to another device."""
    return array.shape, array.dtype, getattr(array, "device", None)


class Reader:
    """It keeps a buffer on the device for each layout of tensors that it meets."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, _Buffer | None] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Reader, ()  # a copy of a view would be no view

    def read(self, measured: list[Any], copied: list[Any], key: Hashable) -> Reading:
        """The least and the greatest value of each array that is `measured`, and the `copied`.

        One of the two is not finite if any element is not. Of the copies, which last until the
        next read, all but the first may be bools in place of integers. The `key` must change
        whenever a dtype or a device does, or the shape of one that is copied.
        """
        if key not in self._buffers:
            if len(self._buffers) >= _MAX_LAYOUTS:
                self._buffers.clear()
            is_plain = all(map(is_torch, measured + copied))
            is_plain = is_plain and all(one.device == copied[0].device for one in measured)
            self._buffers[key] = _Buffer(measured, copied) if is_plain else None
        if buffer := self._buffers[key]:
            return buffer.read(measured, copied)
        found = list(map(_largest, measured)), copied
        jax = None if any(map(is_torch, measured + copied)) else sys.modules.get("jax")
        sizes, copies = on_host(jax.device_get(found) if jax else found)
        return [float(size) for size in sizes for _ in range(2)], copies


class _Buffer:
    """Bytes on the device, with a view for each value that goes into them."""

    def __init__(self, measured: list[Any], copied: list[Any]) -> None:
        torch = sys.modules["torch"]
        ends = [((), one.dtype) for one in measured for _ in range(2)]
        exact = (one.is_floating_point() or one is copied[0] for one in copied)
        wholes = [
            (v.shape, v.dtype if is_exact else torch.bool)
            for v, is_exact in zip(copied, exact, strict=True)
        ]
        # NumPy has no bfloat16.
        parts = [
            (shape, torch.float32 if dtype == torch.bfloat16 else dtype)
            for shape, dtype in ends + wholes
        ]
        sizes = [np.prod(shape, dtype=int) * dtype.itemsize for shape, dtype in parts]
        starts = np.cumsum([0, *(-(-size // 8) * 8 for size in sizes)]).tolist()
        with torch.inference_mode(False):
            self._bytes = torch.zeros(starts[-1], dtype=torch.uint8, device=copied[0].device)
            views = [
                self._bytes.narrow(0, start, int(size)).view(dtype).view(shape)
                for (shape, dtype), start, size in zip(parts, starts, sizes, strict=False)
            ]
        self._host = np.zeros(starts[-1], np.uint8)
        on_the_host = [
            np.ndarray(shape, str(dtype).removeprefix("torch."), self._host, start)
            for (shape, dtype), start in zip(parts, starts, strict=False)
        ]
        self._memory, count = self._host.data, len(ends)
        self._ends = list(zip(views[:count:2], views[1:count:2], strict=True))
        self._views, self._copies = views[count:], on_the_host[count:]
        codes = (f"{one.dtype.char}{8 - one.itemsize}x" for one in on_the_host[:count])
        self._unpack, self._aminmax = struct.Struct("".join(codes)).unpack_from, torch.aminmax

    def read(self, measured: list[Any], copied: list[Any]) -> Reading:
        for tensor, ends in zip(measured, self._ends, strict=False):
            try:
                self._aminmax(tensor, out=ends)
            except RuntimeError:  # it has a gradient, or is in bfloat16
                self._aminmax(tensor.detach().to(ends[0].dtype), out=ends)
        for tensor, view in zip(copied, self._views, strict=False):
            view.copy_(tensor.detach() if tensor.requires_grad else tensor)
        self._host[:] = self._bytes.numpy(force=True)
        return self._unpack(self._memory), self._copies


def _largest(array: Any) -> Any:
    xp = array_api_compat.array_namespace(array)
    array = array if xp.isdtype(array.dtype, "real floating") else xp.astype(array, xp.float32)
    return xp.max(xp.where(xp.isnan(array), xp.inf, xp.abs(array)))
