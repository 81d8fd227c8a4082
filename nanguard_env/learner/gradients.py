"""How large gradients are, and how large an optimizer can take them."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adamax, Optimizer

from ..libraries.torch import copy_all, flattened, norms
from ..origin.torch.tracer import MAX_NORM
from ..values import vdot

_HALF_MAX = torch.finfo(torch.float16).max
_ADAM: dict[str, Any] = {"eps": 1e-8, "betas": (0.9, 0.999)}
_TINY, _SMALL = 30_000, 200_000  # parameters
_MAX_ROOMS = 8
_Room = tuple[np.ndarray, list[Tensor]]  # an array, and a view of it for each gradient


def dense(gradient: Tensor) -> Tensor:
    """The values that it holds."""
    return gradient.coalesce().values() if gradient.is_sparse else gradient


def sum_of_squares(gradients: list[Tensor]) -> Tensor:
    """For a small model, one copy and one product beat a norm of each."""
    if gradients[0].dtype == torch.float16:  # in which the sum overflows from a norm of 256
        gradients = [gradient.float() for gradient in gradients]
    if sum(map(Tensor.numel, gradients)) <= _SMALL:
        try:
            flat = flattened(gradients)
            return torch.vdot(flat, flat)
        except RuntimeError:  # they are sparse, or on several devices
            pass
    each = norms(list(map(dense, gradients)))
    return torch.stack([norm.to(each[0].device) for norm in each]).square().sum()


class HostSquares:
    """For a tiny model on the CPU, NumPy is quicker still, on an array that is used over again."""

    def __init__(self) -> None:
        self._rooms: dict[tuple[int, ...], _Room | None] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return HostSquares, ()  # a copy of a view would be no view

    def of(self, parameters: list[Tensor], gradients: list[Tensor]) -> float | None:
        """Their gradients' sum of squares. None, if this is not the way for them."""
        key = tuple(map(id, parameters))
        try:
            if key not in self._rooms:
                if len(self._rooms) >= _MAX_ROOMS:
                    self._rooms.clear()
                self._rooms[key] = _room_for(gradients)
            if (room := self._rooms[key]) is None:
                return None
            array, views = room
            copy_all(views, gradients)
        except RuntimeError:  # they are sparse, or have a graph of their own
            self._rooms[key] = None
            return None
        return float(abs(vdot(array, array)))


def _room_for(gradients: list[Tensor]) -> _Room | None:
    sizes = [one.numel() for one in gradients]
    if sum(sizes) > _TINY or not all(one.is_cpu for one in gradients):
        return None
    dtype = functools.reduce(torch.promote_types, (one.dtype for one in gradients), torch.float32)
    whole = torch.zeros(sum(sizes), dtype=dtype, device="cpu")
    parts = zip(whole.split(sizes), gradients, strict=True)
    return whole.numpy(), [part.view(one.shape) for part, one in parts]


def limit(gradient: Tensor, optimizer: Optimizer | None) -> float:
    """The size from which it overflows the optimizer's state. With none, that is Adam's."""
    if gradient.dtype != torch.float16:
        return MAX_NORM
    settings = _ADAM if optimizer is None else optimizer.defaults
    if "eps" not in settings or isinstance(optimizer, Adamax):  # which keep no squares
        return _HALF_MAX * (1 - settings.get("momentum", 0))
    decay = settings.get("betas", [0])[-1] or settings.get("alpha") or settings.get("rho") or 0
    return math.sqrt(_HALF_MAX / (1 - float(decay)))


def is_bad(gradient: Tensor, optimizer: Optimizer | None, scale: Tensor | float | None) -> bool:
    """The careful look at one dense gradient, which may still hold a scaler's factor."""
    order = math.inf if gradient.dtype == torch.float16 and gradient.numel() else 2
    exact = gradient.cpu().double()  # Apple's GPU has no float64
    size = torch.linalg.vector_norm(exact, order).item() / (1 if scale is None else float(scale))
    return not size <= limit(gradient, optimizer)
