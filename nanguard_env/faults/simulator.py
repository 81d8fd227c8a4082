"""MuJoCo's alarm. When its state diverges it resets itself, and returns finite values."""

import sys
from typing import Any

from .fault import Fault

_WARNINGS = ("BADQPOS", "BADQVEL", "BADQACC", "BADCTRL")  # consecutive in MuJoCo's enum


class MujocoAlarm:
    def __init__(self, data: Any, first: int) -> None:
        # A view of MuJoCo's memory: far cheaper to read than the counters' attributes.
        self._counters = data.warning.number[first : first + len(_WARNINGS)]
        self._silence = bytes(self._counters.nbytes)

    @classmethod
    def find(cls, env: Any) -> "MujocoAlarm | None":
        mujoco = sys.modules.get("mujoco")
        if mujoco is not None:
            for data in getattr(env, "__dict__", {}).values():
                if type(data) is mujoco.MjData:
                    return cls(data, int(mujoco.mjtWarning.mjWARN_BADQPOS))
        return None

    def faults(self) -> list[Fault]:
        if self._counters.tobytes() == self._silence:
            return []
        names = [name for name, count in zip(_WARNINGS, self._counters, strict=True) if count]
        self._counters[:] = 0  # an env's own reset may leave them, and they do not count up
        return [Fault("simulator", "env", detail=f"MuJoCo's {', '.join(names)}")]
