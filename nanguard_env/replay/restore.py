"""Putting recorded attributes into an env, and taking them out again."""

import contextlib
import copy
import sys
import types
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np

from ..capture.attributes import Address, Attributes, Entry, read
from ..incidents import PRIVATE, is_withheld

Values = dict[Address, Entry | None]
"""What to set, holders before their items. None is for what was not there."""

_ABSENT = object()
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_CONTAINERS |= {"list": list, "deque": deque}
_MAX_ITEMS = 1_000_000


def differ(one: Entry | None, other: Entry | None) -> bool:
    """Whether they are known to be different values."""
    return (one and one.checksum) != (other and other.checksum)


def can_put_back(entry: Entry | None) -> bool:
    """Whether the file has what it takes to put it back."""
    return entry is None or entry.kind not in ("large", "opaque", "function", PRIVATE)


def last_name(path: Address) -> str:
    """The name that code would assign to."""
    return str(path[-1]).rpartition(".")[2]


class Restorer:
    """Sets attributes without running the env's code. The env may share them with the caller."""

    def __init__(self, env: object, room: float, undo: contextlib.ExitStack) -> None:
        self._attributes, self._undo = Attributes(env, room), undo
        self.snapshot = self._attributes.snapshot
        self.missed: list[Address] = []
        self.changed: set[str] = set()  # the last name in each path that it has set

    def put(self, values: Values) -> None:
        now = self.snapshot()
        for path in sorted(values, key=len):
            entry = values[path]
            if not differ(entry, now.get(path)) or (entry and entry.kind in ("function", PRIVATE)):
                continue
            try:
                self._put(path, entry)
                self.changed.add(last_name(path))
            except (AttributeError, LookupError, TypeError, ValueError):
                self.missed += [path] if entry else []

    def put_scalars(self, changes: list[tuple[str, str, Any]]) -> None:
        for layer, name, value in changes:
            if layer in self._attributes.roots and not is_withheld(value):
                vars(self._attributes.roots[layer])[name] = value
                self.changed.add(name)

    def _put(self, path: Address, entry: Entry | None) -> None:
        holder, key = self._place(path)
        old = _read(holder, key)
        new = _ABSENT if entry is None else self._made(entry, old)
        if entry and entry.in_place and _is_alike(old, new):  # others may hold a view of it
            self._undo.callback(_fill, old, copy.copy(old))
            _fill(old, new)
        elif new is not old:
            _write(holder, key, new)
            self._undo.callback(_write_if_possible, holder, key, old)

    def _place(self, path: Address) -> tuple[Any, Any]:
        roots, first = self._attributes.roots, path[0]
        holder, key = (roots, first) if first in roots else self._attributes.code.shared[first]
        for step in path[1:]:
            holder, key = read(holder, key), step
        return holder, key

    def _made(self, entry: Entry, old: Any) -> Any:
        value, classes = copy.deepcopy(entry.value), self._attributes.code.classes
        match entry.kind:
            case "plain":
                return value
            case "deque":
                return deque(value[1], value[0])
            case "set":
                return set(value)
            case "pairs":
                made = copy.copy(old) if isinstance(old, dict) else {}
                return _fill(made, dict(value))
            case "tensor":
                return sys.modules["torch"].from_numpy(value)
            case "enum":
                return classes.get(value[0], type(old))[value[1]]  # type: ignore[index]
            case "alias":
                return read(*self._place(value))
            case "object":
                return old if type(old).__name__ == value else object.__new__(classes[value])
            case "dict":
                return old if isinstance(old, dict) else _CONTAINERS[value]()
            case "list" if value[1] <= _MAX_ITEMS:
                items = list(old) if type(old).__name__ == value[0] else []
                if items and len(items) == value[1]:
                    return old
                items = (items + [None] * value[1])[: value[1]]
                is_deque = type(old) is deque
                return deque(items, old.maxlen) if is_deque else _CONTAINERS[value[0]](items)
        raise ValueError("it was not kept")


def _read(holder: Any, key: Any) -> Any:
    value = read(holder, key)
    is_sequence = isinstance(holder, list | tuple | deque | types.CellType)
    own = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {key})
    return value if value is not None or is_sequence or key in own else _ABSENT


def _write(holder: Any, key: Any, value: Any) -> None:
    plain: Any = type if isinstance(holder, type) else object  # not the holder's own __setattr__
    is_container = isinstance(holder, dict | list | deque)
    if is_container and value is _ABSENT:
        del holder[key]
    elif is_container:
        holder[key] = value
    elif value is _ABSENT:
        plain.__delattr__(holder, key)
    else:
        plain.__setattr__(holder, key, value)


def _write_if_possible(holder: Any, key: Any, value: Any) -> None:
    with contextlib.suppress(AttributeError, LookupError, TypeError):
        _write(holder, key, value)


def _is_alike(old: Any, new: Any) -> bool:
    if isinstance(old, np.ndarray) and isinstance(new, np.ndarray):
        return (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable
    return type(old) is type(new) and isinstance(old, list | set | deque | dict)


def _fill(container: Any, items: Any) -> Any:
    if isinstance(container, np.ndarray):
        container[...] = items
    else:
        container.clear()
        add = container.update if isinstance(container, set | dict) else container.extend
        add(items)
    return container
