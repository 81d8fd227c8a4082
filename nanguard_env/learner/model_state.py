"""A model's parameters and buffers, which can go bad with no bad gradient."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..death.verdict import spoilt_weights
from ..libraries.torch import norms, uncompiled_name

# The learning rate is blamed only if the largest weight has grown so many times, and this far.
_GROWTH, _LARGE_WEIGHT = 30, 30.0
_POISONED = (
    "A forward pass wrote that, which no skipped update undoes, and the model reads it in eval "
    "mode. Reset it, or resume from an earlier checkpoint."
)


class ModelState:
    """`names` are those of the parameters, which the guard keeps up to date."""

    def __init__(
        self, models: Callable[[], list[torch.nn.Module]], names: dict[Tensor, str]
    ) -> None:
        self._models, self._names = models, names
        self.optimizers: list[torch.optim.Optimizer] = []
        self._first: dict[str, Tensor] = {}  # the largest size in each, when it was first seen

    def screen(self) -> list[Tensor]:
        """A number that is finite if all of it is. This reads nothing from the device."""
        sizes = list(self._sizes({**self._buffers(), **self._parameters()}).values())
        alike = [one.to(sizes[0].device, torch.float32) for one in sizes]
        return [torch.stack(alike).max()] if alike else []

    def spoilt_buffer(self) -> str | None:
        """Two sentences on the first. A mask or a bound may be infinite from the start."""
        for name, size in self._sizes(self._buffers()).items():
            if not size.isfinite() and (self._first[name].isfinite() or "running_" in name):
                return f"The buffer {name} is not finite. {_POISONED}"
        return None

    def spoilt_parameter(self) -> str | None:
        """Two sentences on those that are not finite."""
        parameters = self._parameters()
        for name, size in self._sizes(parameters).items():
            if not size.isfinite():
                return f"{spoilt_weights(parameters)} {self._spoiler(name, parameters[name])}"
        return None

    def growth(self) -> str | None:
        """A sentence, if the weights have blown up."""
        sizes = {name: size.item() for name, size in self._sizes(self._parameters()).items()}
        name = max(sizes, key=sizes.__getitem__, default="")
        first = max((self._first[one].item() for one in sizes), default=math.inf)
        if not math.inf > sizes.get(name, 0) >= max(_LARGE_WEIGHT, _GROWTH * first):
            return None
        return f"The largest weight has grown from {first:.2g} to {sizes[name]:.2g}, in {name}."

    def _spoiler(self, name: str, parameter: Tensor) -> str:
        if not self._first[name].isfinite():
            return "That was so before the first update: look at the checkpoint or initialisation."
        for group in (group for one in self.optimizers for group in one.param_groups):
            is_own = any(one is parameter for one in group["params"])
            eps = group.get("eps")
            if is_own and isinstance(eps, int | float) and not parameter.new_tensor(eps):
                return (
                    f"The optimizer's eps={eps:g} is 0 in {parameter.dtype}, so a gradient "
                    "near 0 makes it divide by 0. Raise eps."
                )
        return "No bad gradient did that, so it was the optimizer's own step or another write."

    def _buffers(self) -> dict[str, Tensor]:
        named = (pair for model in self._models() for pair in model.named_buffers())
        return {uncompiled_name(name): one for name, one in named}

    def _parameters(self) -> dict[str, Tensor]:
        return {name: one for one, name in self._names.items() if one.requires_grad}

    def _sizes(self, named: dict[str, Tensor]) -> dict[str, Tensor]:
        plain = {name: one.detach() for name, one in named.items() if _holds_floats(one)}
        largest = norms(list(plain.values()), math.inf) if plain else []
        sizes = dict(zip(plain, largest, strict=True))
        self._first = sizes | self._first
        return sizes


def _holds_floats(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_floating_point() and tensor.numel() > 0 and not tensor.is_meta
