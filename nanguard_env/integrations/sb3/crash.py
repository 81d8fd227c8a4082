"""Hearing of the error that ends an SB3 run. No callback runs then, so this wraps two methods."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from ...patches import wrap_for

# Not on the model, since SB3 pickles all that a model holds.
_listeners: weakref.WeakKeyDictionary[Any, weakref.WeakMethod] = weakref.WeakKeyDictionary()
_patches: weakref.WeakKeyDictionary[Any, list[weakref.finalize]] = weakref.WeakKeyDictionary()


def listen(model: Any, method: Callable[[BaseException], bool]) -> None:
    """Tell the method of an error, until `stop_listening`. Other models notice nothing.

    If it returns True, it has dealt with the error, and the run goes on.
    """
    _listeners[model] = weakref.WeakMethod(method)
    for name in ("collect_rollouts", "train"):
        if owner := next((kind for kind in type(model).__mro__ if name in vars(kind)), None):
            _patches.setdefault(model, []).append(wrap_for(model, owner, name, _telling))


def stop_listening(model: Any) -> None:
    """The listener must call this at an error that ends the run, too."""
    _listeners.pop(model, None)
    for let_go in _patches.pop(model, ()):
        let_go()


def _telling(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(model, *args, **kwargs)
        except BaseException as error:
            listener = _listeners[model]() if model in _listeners else None
            if listener is None:
                stop_listening(model)
            elif listener(error):
                return None
            raise

    return method
