"""Hearing NumPy's float errors. Each still warns, raises or passes as the user has set it."""

import sys
import threading
import traceback
import warnings
import weakref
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
        self.lasting: list[weakref.WeakMethod] = []  # from `start` on
        self.hearers: list[Hear] = []  # within `call`. Only the last of all hears
        self.earlier: Any = None

    def write(self, text: str) -> None:
        message = text.removeprefix("Warning: ").strip()
        if hearers := self.hearers or [hear for one in self.lasting if (hear := one())]:
            hearers[-1](message, traceback.walk_stack(sys._getframe(1)))  # noqa: SLF001
        else:
            stop(None)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


_log = _Log()


def start(hear: Hear) -> None:
    """Have a method listen in this thread, until `stop` or until its object is gone.

    A user's own handler of errors leaves nothing to hear.
    """
    _log.lasting.append(weakref.WeakMethod(hear))
    if taken := _free_kinds(np.geterr()):
        _log.earlier = np.seterrcall(_log)
        np.seterr(**taken)


def stop(hear: Hear | None) -> None:
    """What the user has set in the meantime stays set.

    No finalizer may call this: Python 3.11 can crash if a collection sets a context variable.
    """
    _log.lasting = [one for one in _log.lasting if one() not in (hear, None)]
    if not _log.lasting and np.geterrcall() is _log:
        np.seterr(**users_modes())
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
    is_ours = np.geterrcall() is _log
    return modes | {kind: "warn" for kind in _KINDS if is_ours and modes[kind] == "log"}
