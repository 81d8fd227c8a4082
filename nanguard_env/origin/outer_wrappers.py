"""The wrappers above a guard, which can make a NaN that it never sees."""

import atexit
import math
import sys
import time
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import gymnasium as gym
import numpy as np

from ..faults import element_name
from ..known_wrappers import NO_ARITHMETIC
from ..spaces import leaves
from ..stack import guard_on, has_workers, innermost, layers, local_sub_envs
from ..values import as_numbers, vdot
from .schedule import Schedule

# Where a layer keeps the latest values that it got from beneath: VecNormalize, then DummyVecEnv.
_KEPT = {"observation": ("old_obs", "buf_obs"), "reward": ("old_reward", "buf_rews")}


def first_non_finite(value: object, root: str, rows: int = 0) -> str | None:
    """Such as "NaN in observation[1]". The first `rows` axes are left out of the index."""
    if type(value) is np.ndarray and value.dtype.kind == "f" and math.isfinite(vdot(value, value)):
        return None
    for name, leaf in leaves(value, root):
        array = as_numbers(leaf)
        if array is not None and array.dtype.kind == "f" and not (good := np.isfinite(array)).all():
            index = np.unravel_index(good.argmin(), good.shape)
            element = element_name(name, index[rows:])
            return f"{'NaN' if np.isnan(array[index]) else array[index]} in {element}"
    return None


class OuterWrappers:
    """Those of one env or batch. It names one only if the others are ruled out."""

    def __init__(self, env: object) -> None:
        self._layers = list(_above_guard(env))  # outermost first
        self.suspects = [one for one in self._layers if _may_make(one, "")]
        self.caught: Any = None
        self._schedule = Schedule()
        self._see: object = None  # our profile function

    def watch(self, tell: Callable[[], object] = lambda: None) -> None:
        """For a while, look at what each returns. The first to return a bad value has made it."""
        if not (self.suspects and self._schedule) or self.caught is not None or sys.getprofile():
            return
        suspects = set(map(id, self.suspects))
        deadline = time.monotonic() + self._schedule.next_try().seconds

        def see(frame: FrameType, event: str, result: Any) -> None:
            call = frame.f_code.co_name
            if event == "return" and call in ("step", "step_wait", "reset"):
                layer, values = frame.f_locals.get("self"), result
                if isinstance(result, tuple):
                    values = result[: 1 if call == "reset" else 2]
                if id(layer) in suspects and first_non_finite(values, ""):
                    self.caught = layer
                    self.stop_watching()
                    tell()
            elif event == "call" and time.monotonic() > deadline:
                self.stop_watching()

        # A profile function leaves the wrappers as they are, and trainers pickle some of those.
        self._see = see
        sys.setprofile(see)
        atexit.register(self.stop_watching)  # or it would run as the modules are torn down

    def stop_watching(self) -> None:
        """It also stops by itself."""
        atexit.unregister(self.stop_watching)
        if self._see is not None and sys.getprofile() is self._see:
            sys.setprofile(None)

    def makers(self, field: str, just_now: bool = False) -> list[str]:
        """Who can have made a bad "observation" or "reward"; `just_now`, in the last step."""
        found = self._layers if self.caught is None else [self.caught]
        for layer in list(found) if just_now and self.caught is None else ():
            kept = [vars(layer)[name] for name in _KEPT[field] if name in vars(layer)]
            if kept and layer in found:
                at = found.index(layer) + 1
                found = found[at:] if first_non_finite(kept[0], "") else found[:at]
        found = [one for one in found if _may_make(one, field)]
        negative = [one for one in found if field != "reward" and _has_negative_variance(one)]
        if negative or (just_now and len(found) == 1):
            self.caught = (negative or found)[-1]
        if negative:
            return [f"{type(self.caught).__name__}, whose variance is negative"]
        return list(dict.fromkeys(map(_name, found)))


def _above_guard(env: object) -> Iterator[Any]:
    for stack in [env] if any(map(_has_guard, layers(env))) else [env, *local_sub_envs(env)]:
        for layer in layers(stack):
            if _has_guard(layer):
                break
            if layer is not innermost(stack) or hasattr(layer, "num_envs"):
                yield layer


def _has_guard(layer: object) -> bool:
    return guard_on(layer) is not None


def _may_make(layer: Any, field: str) -> bool:
    other: Any = {"reward": gym.ObservationWrapper, "observation": gym.RewardWrapper}.get(field)
    step = getattr(type(layer), "step", type)
    only_changes_others = step in (gym.ActionWrapper.step, other and other.step)
    return type(layer).__name__ not in NO_ARITHMETIC and not only_changes_others


def _has_negative_variance(layer: Any) -> bool:
    kept = vars(layer).get("obs_rms")
    each = kept.values() if isinstance(kept, dict) else [kept]
    return any(np.any(getattr(one, "var", 0) < 0) for one in each)


def _name(layer: Any) -> str:
    in_workers = layer is innermost(layer) and has_workers(layer)
    return "a wrapper in the workers" if in_workers else type(layer).__name__
