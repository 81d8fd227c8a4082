"""Getting an error out of a worker process whose library would lose it."""

import contextlib
import sys
from types import FrameType
from typing import Any

from ..errors import NanGuardError

_SB3_WORKER = "stable_baselines3.common.vec_env.subproc_vec_env"


def tell_parent(message: str) -> None:
    """In a SubprocVecEnv worker, make the parent raise our error instead of a bare EOFError."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == _SB3_WORKER:
            with contextlib.suppress(KeyError, OSError):
                frame.f_locals["remote"].send(_RaisedOnArrival(message))
            return
        frame = frame.f_back


class _RaisedOnArrival:
    def __init__(self, message: str) -> None:
        self._message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return _raise, (self._message,)


def _raise(message: str) -> None:
    raise NanGuardError(message)
