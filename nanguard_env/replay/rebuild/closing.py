"""An env with no `close` of its own holds its files and locks until it is collected."""

import gc
import threading

from ...stack import is_env, layers

_MAX_OBJECTS = 300
_is_due = threading.Event()


def note_released(env: object) -> None:
    """A collection takes as long as a whole replay, so most envs go without."""
    if _holds_resources(env):
        _is_due.set()


def collect_released() -> None:
    """Call this before another env is built, and before the shield ends."""
    if _is_due.is_set():
        _is_due.clear()
        gc.collect()


def _holds_resources(env: object) -> bool:
    objects = list(layers(env))
    for one in objects:
        if hasattr(type(one), "__del__") or (hasattr(type(one), "close") and not is_env(one)):
            return True
        if len(objects) < _MAX_OBJECTS and not isinstance(one, type):
            own = one if type(one) is dict else getattr(one, "__dict__", {})
            objects += list(own.values())[:_MAX_OBJECTS]
    return False
