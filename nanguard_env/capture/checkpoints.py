"""What a journal keeps of an env's attributes, so that replay can put them back."""

import contextlib
import functools
import operator
import pickle
from collections.abc import Callable
from typing import Any

from .arguments import is_secret
from .attributes import PASSED_OVER, SCALARS, Attributes, Snapshot, count_bad, entry_of, roots_of

SHARE = 1 / 16
"""How much of `max_history_mb` one snapshot may take."""
_PROBATION_CALLS, _WATCH_CALLS = 100, 1000
_MAX_TEXT = 200
_ABSENT = object()


class Checkpoints:
    """Keeps the attributes as the guard found them, and as they were at one later reset.

    A whole snapshot costs as much as a hundred steps. So every reset gets only a glance at the
    layers' own scalars, and only an env that is being set from outside is watched between calls.
    """

    def __init__(self, env: object, max_bytes: float) -> None:
        self._env, self._room = env, max_bytes * SHARE
        self._attach()
        self._birth = _frozen(self._attributes.snapshot())
        self._code = pickle.dumps(self._attributes.code.summary())
        self.uses_torch = self._attributes.code.uses_torch
        self._checkpoint = b""
        self._glance: list[Any] = []
        self._keys: list[list[str]] = []
        self.watching = _PROBATION_CALLS
        """For how many more calls `after_call` and `set_from_outside` must be called."""

    def __getstate__(self) -> dict[str, Any]:
        state = {**vars(self), "_spaces": [], "_getters": [], "_left": []}
        state.pop("_attributes", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        with contextlib.suppress(Exception):  # in a cycle, the env's copy may not be whole yet
            self._attach()

    def _attach(self) -> None:
        """Take the references into the env, which a copy must not share."""
        roots = roots_of(self._env)
        self._names, self._spaces = list(roots), [vars(root) for root in roots.values()]
        self._left = [space.copy() for space in self._spaces]
        self._getters: list[tuple[Callable[[Any], Any], dict[str, Any], int]] = []

    @functools.cached_property
    def _attributes(self) -> Attributes:
        return Attributes(self._env, self._room)

    @property
    def size(self) -> int:
        return 2 * len(self._birth) + len(self._checkpoint)  # it also holds on to first values

    def was_bad_at_birth(self, address: tuple[Any, ...]) -> bool | None:
        """Whether the value there held a NaN or an infinity. None, if that is not known."""
        for path, kind, _, value, _ in pickle.loads(self._birth):
            if path == address and value is not None and kind in ("large", "plain", "tensor"):
                return bool(value if kind == "large" else count_bad(value))
        return None

    def take(self) -> bool:
        """Replace the checkpoint with one of this moment. Returns whether that worked."""
        self._checkpoint = self._snapshot()
        return bool(self._checkpoint)

    def glance(self) -> None:
        self._glance = glance = []
        with_new_names = not self._getters
        try:
            for get, space, count in self._getters:  # a plain loop is the quickest
                with_new_names |= len(space) != count
                glance.append(get(space))
        except KeyError:
            with_new_names = True
        if with_new_names:
            self._find_scalars()
            self._glance = [get(space) for get, space, _ in self._getters]

    def after_call(self) -> None:
        self.watching -= 1
        self._left = [space.copy() for space in self._spaces] if self.watching else []

    def set_from_outside(self) -> list[tuple[str, str, Any]]:
        """The scalars that have changed since the last call ended: layer, name and value."""
        changes = [
            (name, key, value)
            for name, space, left in zip(self._names, self._spaces, self._left, strict=False)
            for key, value in list(space.items())
            if value is not left.get(key, _ABSENT) and _is_kept(key, value)
        ]
        self._left = []
        self.watching = _WATCH_CALLS if changes else self.watching
        return changes

    def states(self, checkpoint_call: int | None) -> dict[str, Any]:
        """All of it as plain data, with the attributes as they are now."""
        glance = {
            (name, key): entry_of("plain", value)
            for name, keys, values in zip(self._names, self._keys, self._glance, strict=False)
            for key, value in zip(keys, values, strict=False)
            if _is_kept(key, value)
        }
        has_checkpoint = checkpoint_call is not None and self._checkpoint
        end = self._snapshot()
        return {
            "code": pickle.loads(self._code),
            "birth": pickle.loads(self._birth),
            "checkpoint_call": checkpoint_call if has_checkpoint else None,
            "checkpoint": pickle.loads(self._checkpoint) if has_checkpoint else [],
            "last_reset": _rows(glance),
            "end": pickle.loads(end) if end else None,
        }

    def _snapshot(self) -> bytes:
        with contextlib.suppress(Exception):  # an env can hold anything, and the run matters more
            return _frozen(self._attributes.snapshot())
        return b""

    def _find_scalars(self) -> None:
        self._keys, self._getters = [], []
        for space in self._spaces:
            # What is None may become a simulator, which we must not keep alive.
            keys = [k for k, v in list(space.items()) if v is not None and _is_kept(k, v)]
            self._keys.append(keys)
            get = operator.itemgetter(*keys, keys[0]) if keys else _nothing  # always a tuple
            self._getters.append((get, space, len(space)))


def _nothing(space: object) -> tuple[()]:
    return ()


def _is_kept(key: str, value: Any) -> bool:
    is_small = type(value) in SCALARS and not (type(value) is str and len(value) > _MAX_TEXT)
    return is_small and not PASSED_OVER.fullmatch(key) and not is_secret(key, value)


def _rows(snapshot: Snapshot) -> list[tuple[Any, ...]]:
    return [(path, *entry) for path, entry in snapshot.items()]


def _frozen(snapshot: Snapshot) -> bytes:
    return pickle.dumps(_rows(snapshot))  # only to shrink our own copies, in memory
