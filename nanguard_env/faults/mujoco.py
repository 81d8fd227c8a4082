"""MuJoCo's alarm. When its state diverges it resets itself, and returns finite values."""

import sys

import numpy as np

_WARNINGS = ("BADQPOS", "BADQVEL", "BADQACC", "BADCTRL")  # consecutive in MuJoCo's enum


class MujocoAlarm:
    """The warning counters of one MjData. Find it anew after a reset, which may load a model."""

    def __init__(self, counters: np.ndarray) -> None:
        # Each counter shares a struct with a detail. One stretch of memory is quicker to read.
        self._stride = counters.strides[0] // counters.itemsize
        length = self._stride * (len(counters) - 1) + 1
        self.memory = np.lib.stride_tricks.as_strided(counters, (length,), (counters.itemsize,))
        self._silence = bytes(self.memory.nbytes)

    @classmethod
    def find(cls, *envs: object) -> "MujocoAlarm | None":
        """The alarm of the first MjData that any of these holds."""
        mujoco = sys.modules.get("mujoco")
        for data in (v for env in envs if mujoco for v in getattr(env, "__dict__", {}).values()):
            if mujoco and type(data) is mujoco.MjData:
                # A view of MuJoCo's memory: far cheaper to read than the counters' attributes.
                first = int(mujoco.mjtWarning.mjWARN_BADQPOS)
                return cls(data.warning.number[first : first + len(_WARNINGS)])
        return None

    def read(self) -> str:
        """What MuJoCo has warned of since the last reading, or an empty string."""
        if self.memory.tobytes() == self._silence:
            return ""
        counters = self.memory[:: self._stride]
        names = [name for name, count in zip(_WARNINGS, counters, strict=True) if count]
        self.memory[:] = 0  # an env's own reset may leave them, and they do not count up
        return f"MuJoCo's {', '.join(names)}" if names else ""
