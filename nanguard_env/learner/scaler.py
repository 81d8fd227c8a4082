"""Seeing through a GradScaler. torch has no hook for it, so this wraps its `step`."""

import functools
from collections.abc import Callable
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from ..patches import wrap_for

MIN_SCALE = 2.0**-14  # a gradient that overflows float16 at this scale is over 1e9
MAX_STALLED = 30  # overflows in a row that have not lowered the scale
_HOOKS, _SCALER = "_nanguard_overflow_hooks", "_nanguard_scaler"


class Overflows:
    """One optimizer's overflows in a row. They are normal while a lower scale may yet end them."""

    def __init__(self) -> None:
        self.scale, self._stalled = float("inf"), 0

    def is_normal(self, scaler: GradScaler) -> bool:
        """Note one more."""
        earlier, self.scale = self.scale, scaler.get_scale()
        self._stalled += self.scale >= earlier
        return self.scale >= MIN_SCALE and self._stalled < MAX_STALLED


def stepping_scaler(optimizer: Optimizer) -> GradScaler | None:
    """The scaler whose `step` is under way for this optimizer, if it has a hook."""
    return getattr(optimizer, _SCALER, None)


def guard_count(optimizer: Optimizer) -> int:
    """How many guards watch it. Each has one hook."""
    return len(vars(optimizer).get(_HOOKS, ()))


class OverflowHook:
    """Calls the hook when a scaler does not step this optimizer. Others notice nothing."""

    def __init__(self, optimizer: Optimizer, hook: Callable[[Optimizer], object]) -> None:
        self._hooks, self._hook = vars(optimizer).setdefault(_HOOKS, []), hook
        self._hooks.append(hook)
        self._let_go = wrap_for(optimizer, GradScaler, "step", _with_hooks)

    def remove(self) -> None:
        self._hooks.remove(self._hook)
        self._let_go()


def _with_hooks(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        hooks = getattr(optimizer, _HOOKS, None)
        if not hooks or not scaler.is_enabled() or stepping_scaler(optimizer):
            return original(scaler, optimizer, *args, **kwargs)
        steps: list[object] = []
        setattr(optimizer, _SCALER, scaler)
        try:
            with optimizer.register_step_pre_hook(lambda *call: steps.append(call)):
                result = original(scaler, optimizer, *args, **kwargs)
            for hook in [] if steps else list(hooks):
                hook(optimizer)
        finally:
            setattr(optimizer, _SCALER, None)
        return result

    return step
