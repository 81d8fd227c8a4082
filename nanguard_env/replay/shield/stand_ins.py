"""The table of other functions that act differently under a shield."""

import functools
import socket
import threading
from typing import Any

from ...stack import is_env
from .audit import stop_connection, stop_start
from .state import Shield, callers, current, is_users, shields, unshielded
from .writers import Call, Wrap

_VECTOR_ENVS = ("gymnasium.vector.", "gym.vector.", "stable_baselines3.common.vec_env.")


def _when_shielded(stand_in: Call) -> Wrap:
    """`stand_in` takes the shield, the original function, and that function's arguments."""

    def wrap(original: Call) -> Call:
        @functools.wraps(original)
        def either(*args: Any, **kwargs: Any) -> Any:
            if shield := current():
                return stand_in(shield, original, *args, **kwargs)
            return original(*args, **kwargs)

        return either

    return wrap


@_when_shielded
def _start_thread(shield: Shield, start: Call, thread: threading.Thread) -> None:
    shields[thread] = shield
    start(thread)


@_when_shielded
def _start_process(shield: Shield, start: Call, process: Any) -> None:
    """The worker of a vector env may start, and has the shield too."""
    starter = next(callers()).f_globals.get("__name__", "")
    if starter.startswith(_VECTOR_ENVS):
        own = vars(process)
        own["_target"] = functools.partial(_work, shield.mirror.scratch, own["_target"])
    else:
        stop_start(shield)
    with unshielded():
        start(process)


def _work(scratch: str, target: Call, *args: Any, **kwargs: Any) -> None:
    from .scope import work_shielded  # which installs this table

    work_shielded(scratch, functools.partial(target, *args, **kwargs))


@_when_shielded
def _send(shield: Shield, send: Call, link: socket.socket, *args: Any, **kwargs: Any) -> Any:
    """An env that the caller has built may be connected already."""
    if link.family in (socket.AF_INET, socket.AF_INET6):
        stop_connection(shield, "the server that it holds a socket to")
    return send(link, *args, **kwargs)


@_when_shielded
def _at_exit(shield: Shield, register: Call, function: Call, *args: Any, **kwargs: Any) -> Any:
    """A function's shield ends before the process does, so the env's handlers are dropped."""
    is_the_envs = any(map(is_users, [*callers()][:1])) or is_env(getattr(function, "__self__", 0))
    if shield.lasts_to_exit or not is_the_envs:
        return register(function, *args, **kwargs)
    shield.note_importers()
    return function


@_when_shielded
def _temporary_folder(shield: Shield, _: Call) -> str:
    return shield.mirror.temporary


@_when_shielded
def _dropped(*_: Any) -> None:
    """A log's file may have been open before, and to rotate it would rename the user's."""


@_when_shielded
def _as_if_unshielded(_: Shield, function: Call) -> Any:
    with unshielded():
        return function()


@_when_shielded
def _step(shield: Shield, step: Call, *args: Any, **kwargs: Any) -> Any:
    for frame in callers():
        if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") != "__main__":
            advice = "step a guarded env as its module is imported (put that under a __main__ test)"
            shield.stop(advice, frame)
    return step(*args, **kwargs)


_SENDS = dict.fromkeys(("socket.send", "socket.sendall", "socket.sendmsg"), _send)
STAND_INS: dict[str, dict[str, Wrap]] = {
    "atexit": {"register": _at_exit},
    "logging": {"FileHandler.handle": _dropped},
    "multiprocessing.process": {"BaseProcess.start": _start_process},
    "multiprocessing.util": {"get_temp_dir": _as_if_unshielded},  # it keeps that folder for good
    "socket": _SENDS,
    "ssl": {"SSLSocket.send": _send, "SSLSocket.write": _send},
    "tempfile": {"gettempdir": _temporary_folder},
    "threading": {"Thread.start": _start_thread},
    "nanguard_env.core.agents": {"AgentsGuard.step": _step},
    "nanguard_env.batch.guard": {"BatchGuard.admit": _step},
    "nanguard_env.core.single": {"EnvGuard.step": _step},
}
