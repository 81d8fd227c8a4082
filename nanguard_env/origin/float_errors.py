"""Hearing NumPy's float errors. Each still warns, raises or passes as the user has set it."""

import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np

Frames = Iterator[tuple[FrameType, int]]
Hear = Callable[[str, Frames], None]
"""Takes NumPy's message, such as "invalid value encountered in log", and the stack."""
_KINDS = "divide", "over", "invalid"


class _Log(threading.local):
    """Takes over the errors that would warn. NumPy's mode "log" writes their messages here."""

    def __init__(self) -> None:
        self.hearers: list[Hear] = []  # only the last of them hears
        self.taken: dict[str, Any] = {}
        self.earlier: Any = None

    def write(self, text: str) -> None:
        message = text.removeprefix("Warning: ").strip()
        if self.hearers:
            self.hearers[-1](message, traceback.walk_stack(sys._getframe(1)))  # noqa: SLF001
        warnings.warn(message, RuntimeWarning, stacklevel=2)


_log = _Log()


def start(hear: Hear) -> None:
    """Listen in this thread until `stop`. A user's own handler of errors leaves nothing to hear."""
    _log.hearers.append(hear)
    if taken := _free_kinds(np.geterr()):
        _log.taken, _log.earlier = taken, np.seterrcall(_log)
        np.seterr(**taken)


def stop(hear: Hear) -> None:
    """What the user has set in the meantime stays set."""
    if hear not in _log.hearers:
        return
    _log.hearers.remove(hear)
    if not _log.hearers:
        np.seterr(**users_modes())
        _log.taken = {}
        if np.geterrcall() is _log:
            np.seterrcall(_log.earlier)


def call(hear: Hear, function: Callable[..., Any], args: tuple, named: dict[str, Any]) -> Any:
    """Listen during one call. This takes a third of the time of `start` and `stop`."""
    before = after = np.geterr()
    taken, hearers = _free_kinds(before), _log.hearers
    hearers.append(hear)
    try:
        if not taken:
            return function(*args, **named)
        with np.errstate(call=_log, **taken):
            try:
                return function(*args, **named)
            finally:
                after = np.geterr()
    finally:
        hearers.remove(hear)
        if after is not before and after != before | taken:  # a `seterr` within it must last
            changed: Any = {kind: mode for kind, mode in after.items() if mode != "log"}
            np.seterr(**changed)


def _free_kinds(modes: Any) -> dict[str, Any]:
    if "call" in modes.values() or "log" in modes.values():
        return {}
    return {kind: "log" for kind in _KINDS if modes[kind] == "warn"}


def users_modes() -> dict[str, Any]:
    """What `np.geterr` would say if nobody were listening."""
    modes: Any = np.geterr()
    return modes | {kind: "warn" for kind in _log.taken if modes[kind] == "log"}
