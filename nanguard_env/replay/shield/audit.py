"""Stops what has not been redirected, going by Python's audit events."""

import functools
import os
import sys
from typing import Any

from .state import Shield, callers, current, is_users, shields, unshielded

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each path that an event changes: its place among the arguments, and that of its `dir_fd`.
_CHANGES: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.chflags": [(0, None)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.removexattr": [(0, None)],
    "os.rename": [(0, 2), (1, 3)],
    "os.rmdir": [(0, 1)],
    "os.setxattr": [(0, None)],
    "os.symlink": [(1, 2)],
    "os.truncate": [(0, None)],
    "os.utime": [(0, 3)],
    "shutil.rmtree": [(0, 1)],
    "sqlite3.connect": [(0, None)],
    "_winapi.CopyFile2": [(1, None)],
}
_STARTS = {"os.exec", "os.fork", "os.forkpty", "os.posix_spawn", "os.spawn", "os.startfile"}
_STARTS |= {"os.system", "subprocess.Popen", "_winapi.CreateProcess"}
_SIGNALS = {"os.kill", "os.killpg"}
_CONNECTS = {"socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo"}
_WATCHED = {*_CHANGES, *_STARTS, *_SIGNALS, *_CONNECTS}
# These ask the system about itself, or talk only to their own process and its children.
_HARMLESS = {"ctypes.util", "platform", "uuid", "multiprocessing.resource_tracker"}
_HARMLESS_FUNCTIONS = {"socketpair", "_fallback_socketpair", "_write_to_self"}


@functools.cache
def listen() -> None:
    """Python cannot take the hook away again. With no shield, it returns at once."""
    sys.addaudithook(_audit)


def stop_start(shield: Shield) -> None:
    """Stop before a process is started, unless a library is being imported."""
    if not (_is_harmless() or _is_library_import()):
        shield.stop("start a process")


def stop_connection(shield: Shield, address: object) -> None:
    """Stop before anything is sent there."""
    if not _is_harmless():
        shield.stop(f"connect to {address}")


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not shields or event not in _WATCHED or not (shield := current()):
        return
    if event in _STARTS:
        stop_start(shield)
    elif event in _SIGNALS:
        if arguments[1] and arguments[0] != os.getpid() and not _is_for_a_child():
            shield.stop(f"send a signal to process {arguments[0]}")
    elif event == "socket.getaddrinfo":  # a connection begins with this, and it asks a server
        if arguments[0] and arguments[1]:
            stop_connection(shield, arguments[:2])
    elif event in _CONNECTS:
        if arguments[1] is not None:
            stop_connection(shield, arguments[1])
    elif event != "open" or arguments[2] & _WRITING:
        with unshielded():
            _review_change(shield, event, arguments)


def _review_change(shield: Shield, event: str, arguments: tuple[Any, ...]) -> None:
    for at, folder_at in _CHANGES[event]:
        path = arguments[at]
        folder = arguments[folder_at] if folder_at and arguments[folder_at:] else None
        if folder not in (None, -1) and not os.path.isabs(path):
            is_allowed = os.path.basename(path) == path and _is_in_scratch(shield, folder)
        elif event in ("os.remove", "os.rename") and os.path.islink(path):  # not what it leads to
            is_allowed = shield.mirror.allows(os.path.dirname(os.path.abspath(path)))
        else:
            is_allowed = shield.mirror.allows(path) or _changes_nothing(event, path)
        if not is_allowed:
            shield.stop(f"change or delete {os.path.abspath(os.fsdecode(path))}")


def _changes_nothing(event: str, path: Any) -> bool:
    """As when the call is going to fail."""
    if event == "sqlite3.connect":
        return sys._getframe(3).f_globals["__name__"] == f"{__package__}.sqlite"  # noqa: SLF001
    if event in ("open", "os.mkdir"):
        return os.path.isdir(path) if event == "open" else os.path.lexists(path)
    return event in ("os.remove", "os.rmdir", "shutil.rmtree") and not os.path.lexists(path)


def _is_in_scratch(shield: Shield, descriptor: int) -> bool:
    folders = (folder for folder, _, _ in os.walk(shield.mirror.scratch))
    return any(os.path.samestat(os.fstat(descriptor), os.stat(one)) for one in folders)


def _libraries_at_work() -> list[Any]:
    """The frames between the event and the user's nearest line."""
    frames = list(callers())
    return frames[: next((at for at, frame in enumerate(frames) if is_users(frame)), None)]


def _is_harmless() -> bool:
    return any(
        frame.f_globals.get("__name__") in _HARMLESS or frame.f_code.co_name in _HARMLESS_FUNCTIONS
        for frame in _libraries_at_work()
    )


def _is_library_import() -> bool:
    modules = (frame for frame in _libraries_at_work() if frame.f_code.co_name == "<module>")
    return any(frame.f_globals.get("__name__") != "__main__" for frame in modules)


def _is_for_a_child() -> bool:
    names = (str(frame.f_globals.get("__name__")) for frame in _libraries_at_work())
    return any(name.startswith(("multiprocessing.", "subprocess")) for name in names)
