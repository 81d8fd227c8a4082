"""Which threads are shielded, and how one is stopped."""

import contextlib
import linecache
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NoReturn

from ...user_code import PACKAGE, file_of, is_library
from ..interrupts import interrupt
from .mirror import Mirror

EVERY_THREAD = threading.Thread()
"""As a key of `shields`, it stands for the whole process."""
shields: weakref.WeakKeyDictionary[threading.Thread, "Shield"] = weakref.WeakKeyDictionary()
_exempt = threading.local()
_SHIELD = os.path.dirname(__file__) + os.sep
_CALLING_THE_ENV = tuple(os.path.join(PACKAGE, folder, "") for folder in ("replay", "check"))
_SECONDS_TO_UNWIND = 2


class Stopped(BaseException):
    """No `Exception`, or it would count as the env's fault."""


class Shield:
    """The scratch folder of one replay or check, and the reason why it was stopped, if it was."""

    def __init__(self, scratch: str) -> None:
        self.mirror = Mirror(scratch)
        self.has_landlock = self.lasts_to_exit = False
        self.waiting: threading.Thread | None = None  # the thread that called for the shield
        self.lock = threading.Lock()
        self.incomplete_modules: set[str] = set()  # their import did not have its full effect
        self.undo = contextlib.ExitStack()  # for when a function's shield ends
        self.diverted: set[int] = set()
        self._reason = Path(scratch, "stopped")  # a file, as a worker process may be stopped too

    def stop(self, act: str, frame: FrameType | None = None) -> NoReturn:
        """Stop before the user's nearest line does this."""
        with unshielded():
            frame = frame or next((f for f in callers() if is_users(f)), None)
            reason = (
                f"{_line_of(frame)} would {act}, so nanguard stopped it. If that is safe, pass "
                "--allow-outside (in Python, allow_outside=True)."
            )
            with contextlib.suppress(OSError), open(self._reason, "x", encoding="utf-8") as file:
                file.write(reason)
                timer = threading.Timer(_SECONDS_TO_UNWIND, self._wake, [self.waiting])
                timer.daemon = True
                timer.start()
        raise Stopped(reason)

    def take_reason(self) -> str | None:
        """That of the first stop since this was last asked."""
        with unshielded(), contextlib.suppress(FileNotFoundError):
            reason = self._reason.read_text(encoding="utf-8")
            self._reason.unlink()
            return reason
        return None

    def note_importers(self) -> None:
        modules = (f for f in callers() if f.f_code.co_name == "<module>" and is_users(f))
        self.incomplete_modules.update(frame.f_globals.get("__name__", "") for frame in modules)

    def _wake(self, thread: threading.Thread | None) -> None:
        """The env may have swallowed the stop, or be waiting for a thread that it has ended."""
        with self.lock:
            if thread and thread is self.waiting and self._reason.exists():
                interrupt(thread)


def current() -> Shield | None:
    """The shield over this thread."""
    if not shields or getattr(_exempt, "now", False):
        return None
    return shields.get(EVERY_THREAD) or shields.get(threading.current_thread())


@contextlib.contextmanager
def unshielded(is_exempt: bool = True) -> Iterator[None]:
    """For the shield's own work."""
    before, _exempt.now = getattr(_exempt, "now", False), is_exempt
    try:
        yield
    finally:
        _exempt.now = before


def stop_if_denied(error: BaseException | None) -> None:
    """What Landlock has refused reaches the env as an error, which is no fault of the env's."""
    shield = current()
    while shield and shield.has_landlock and isinstance(error, Exception):
        if isinstance(error, PermissionError) or "permission denied" in str(error).lower():
            shield.stop(f"write or connect from compiled code ({error})", _raiser(error))
        error = error.__cause__ or error.__context__


def callers(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """The frames from that one, or from here, up to the code of ours that has called the env."""
    frame: FrameType | None = innermost or sys._getframe(1)  # noqa: SLF001
    while frame:
        file = frame.f_code.co_filename
        if not file.startswith(_SHIELD):
            if file.startswith(_CALLING_THE_ENV):
                return
            yield frame
        frame = frame.f_back


def is_users(frame: FrameType) -> bool:
    """Whether its code is no library's."""
    return not is_library(file_of(frame))


def _raiser(error: BaseException) -> FrameType | None:
    frame, trace = None, error.__traceback__
    while trace:
        frame, trace = trace.tb_frame if is_users(trace.tb_frame) else frame, trace.tb_next
    return frame


def _line_of(frame: FrameType | None) -> str:
    frame = frame or next(reversed([f for f in callers() if not _is_ours(f)]), None)
    if frame is None:
        return "The env"
    file, line = file_of(frame), frame.f_lineno
    return f"`{linecache.getline(file, line).strip()}` at {file}:{line}"


def _is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith((PACKAGE, "<frozen"))
