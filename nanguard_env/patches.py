"""Standing in for another library's attribute, for a while."""

import contextlib
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

_INHERITED = object()
_lock = threading.RLock()  # a user may be collected, and so let go, at any moment
_users: Counter[tuple[type, str]] = Counter()
_undo: dict[tuple[type, str], contextlib.ExitStack] = {}


class StandIn:
    """Takes the place of a method in a class of the user's, for as long as the process lasts."""

    original: Any


@contextlib.contextmanager
def replaced(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """Afterwards the owner is as it was, unless somebody else has replaced the attribute since."""
    own = vars(owner).get(name, _INHERITED)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if vars(owner).get(name) is stand_in:
            if own is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, own)


def wrap_for(user: object, owner: type, name: str, wrap: Callable[[Any], Any]) -> weakref.finalize:
    """Wrap a method for all its users at once, until the last of them has let go.

    One lets go by calling what this returns, or by being collected.
    """
    key = owner, name
    with _lock:
        _users[key] += 1
        if key not in _undo:
            _undo[key] = contextlib.ExitStack()
            _undo[key].enter_context(replaced(owner, name, wrap(getattr(owner, name))))
    return weakref.finalize(user, _let_go, key)


def _let_go(key: tuple[type, str]) -> None:
    with _lock:
        _users[key] -= 1
        if not _users[key]:
            del _users[key]
            _undo.pop(key).close()
