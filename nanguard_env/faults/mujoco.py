"""MuJoCo's alarm. When its state diverges it resets itself, and returns finite values."""

import functools
import sys
from typing import Any

import numpy as np

_WARNINGS = ("BADQPOS", "BADQVEL", "BADQACC", "BADCTRL")  # consecutive in MuJoCo's enum


class MujocoAlarm:
    """The warning counters of one MjData. Find it anew after a reset, which may load a model."""

    def __init__(self, holder: object) -> None:
        self._holder = holder

    def __getstate__(self) -> dict[str, object]:
        return {"_holder": self._holder}  # a copy of a view would be no view

    @classmethod
    def find(cls, *envs: object) -> "MujocoAlarm | None":
        """The alarm of the first MjData that any of these holds."""
        return next((cls(env) for env in envs if _data_in(env) is not None), None)

    @functools.cached_property
    def memory(self) -> np.ndarray:
        """From the first counter to the last. It is all 0, unless the alarm has sounded."""
        if (data := _data_in(self._holder)) is None:
            return np.zeros(len(_WARNINGS), np.int32)
        # A view of MuJoCo's memory is far cheaper to read than the counters' attributes.
        counters = data.warning.number[int(sys.modules["mujoco"].mjtWarning.mjWARN_BADQPOS) :]
        length = counters.strides[0] // counters.itemsize * (len(_WARNINGS) - 1) + 1
        return np.lib.stride_tricks.as_strided(counters, (length,), (counters.itemsize,))

    def read(self) -> str:
        """What MuJoCo has warned of since the last reading, or an empty string."""
        if not self.memory.tobytes().strip(b"\0"):
            return ""
        counters = self.memory[:: (len(self.memory) - 1) // (len(_WARNINGS) - 1)]
        names = [name for name, count in zip(_WARNINGS, counters, strict=True) if count]
        self.memory[:] = 0  # an env's own reset may leave them, and they do not count up
        return f"MuJoCo's {', '.join(names)}" if names else ""


def _data_in(env: object) -> Any:
    mujoco = sys.modules.get("mujoco")
    held = getattr(env, "__dict__", {}).values() if mujoco else ()
    return next((one for one in held if mujoco and type(one) is mujoco.MjData), None)
