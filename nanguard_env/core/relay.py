"""Getting an error out of a SubprocVecEnv worker, whose parent would see a bare EOFError."""

import contextlib
import multiprocessing.util
import os
import traceback

from ..errors import NanGuardError

_SB3_WORKER = "stable_baselines3.common.vec_env.subproc_vec_env"
_latest: dict[int, NanGuardError] = {}  # by process, since a forked one inherits this


def relay_if_uncaught(error: NanGuardError) -> None:
    """If this error ends a worker, have the parent raise it. We know that only as it exits."""
    if multiprocessing.parent_process() is not None:
        if os.getpid() not in _latest:
            multiprocessing.util.Finalize(None, _tell_parent, exitpriority=0)
        _latest[os.getpid()] = error


def _tell_parent() -> None:
    error = _latest[os.getpid()]
    for frame, _ in traceback.walk_tb(error.__traceback__):  # those that it came up through
        if frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == _SB3_WORKER:
            with contextlib.suppress(KeyError, OSError):
                frame.f_locals["remote"].send(_RaisedOnArrival(str(error)))


class _RaisedOnArrival(str):
    def __reduce__(self) -> tuple[object, ...]:
        return _raise, (str(self),)


def _raise(message: str) -> None:
    raise NanGuardError(message)
