"""Copies of an env's arguments as plain data. A config object or a table becomes a tagged dict."""

import argparse
import contextlib
import dataclasses
import enum
import numbers
import re
import sys
import types
from collections import OrderedDict
from typing import Any

import numpy as np

from ..incidents.tags import MEMBER, OBJECT, TABLE
from ..stack import is_a
from ..user_code import is_library
from ..values import Unstored, is_whole, pack, unpack
from .places import is_importable, place_of

SECRET = re.compile(r"passw|secret|token|credential|(api|access|private).?key", re.IGNORECASE)
_MAX_BYTES, _MAX_DEPTH, _MAX_OBJECTS = 1_000_000, 16, 20_000


def is_secret(name: str, value: object) -> bool:
    """Whether it looks like a credential, which has no place in a file that people pass on."""
    return isinstance(value, str) and bool(SECRET.search(name))


def is_stored(value: object) -> bool:
    """Whether nothing of a copy was left out."""
    if isinstance(value, dict | list | tuple):
        return is_whole(pack(value)[0])
    return not isinstance(value, Unstored)


def is_table(value: object) -> bool:
    """Whether it is a pandas DataFrame or Series."""
    return is_a(value, "pandas", "DataFrame") or is_a(value, "pandas", "Series")


def is_config_class(kind: type) -> bool:
    """Whether its objects are no more than their attributes."""
    if kind in (argparse.Namespace, types.SimpleNamespace):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    is_own = not is_importable(f"{kind.__module__}:") or bool(file and not is_library(file))
    is_bare = kind.__bases__ == (object,) and is_own
    return (is_bare or dataclasses.is_dataclass(kind)) and not hasattr(kind, "__del__")


def stored_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """A copy of each."""
    return {k: Unstored("secret") if is_secret(k, v) else stored(v) for k, v in arguments.items()}


def stored(value: object) -> Any:
    """A copy, in which what a file cannot hold is `Unstored`."""
    with contextlib.suppress(Exception):  # an argument can be anything, and the run matters more
        packed = pack(_tagged(value, 0, _Room()), exact=True)
        if len(packed[1]) <= _MAX_BYTES:
            return unpack(packed)
    return Unstored(f"{type(value).__name__} of over {_MAX_BYTES:,} bytes")


class _Room:
    """Ends the copying of an argument as soon as it is known to be too large."""

    def __init__(self) -> None:
        self._bytes, self._objects = _MAX_BYTES, _MAX_OBJECTS

    def take(self, value: Any) -> None:
        if is_table(value):
            self._bytes -= 8 * value.size
        elif isinstance(value, np.ndarray | str):
            self._bytes -= value.nbytes if isinstance(value, np.ndarray) else len(value)
        elif isinstance(value, dict | list | tuple):
            self._bytes -= 8 * len(value)
        self._objects -= not isinstance(value, str | numbers.Number)
        if self._bytes < 0 or self._objects < 0:
            raise OverflowError


def _tagged(value: Any, depth: int, room: _Room) -> Any:
    kind = type(value)
    room.take(value)

    def inner(item: object) -> Any:
        return _tagged(item, depth + 1, room)

    if depth > _MAX_DEPTH:
        return Unstored(kind.__name__)
    if kind in (dict, OrderedDict):
        return {
            k: Unstored("secret") if is_secret(str(k), v) else inner(v) for k, v in value.items()
        }
    if kind in (list, tuple):
        return value if {*map(type, value)} <= {int, float} else kind(map(inner, value))
    if isinstance(value, enum.Enum):
        return {MEMBER: place_of(kind), "name": value.name}
    if is_table(value):
        columns = value.items() if value.ndim == 2 else [(value.name, value)]
        index = _column(value.index.name, value.index)
        return {TABLE: value.ndim, "index": index, "columns": [_column(*one) for one in columns]}
    if is_config_class(kind) and hasattr(value, "__dict__"):
        fields = inner(dict(vars(value)))
        # One that is left out, such as a device, fails loudly if the env does use it.
        kept = {name: v for name, v in fields.items() if is_whole(pack(v, exact=True)[0])}
        return {OBJECT: place_of(kind), "fields": kept}
    return value


def _column(name: object, column: Any) -> tuple[object, str, Any]:
    values = np.asarray(column)
    if "datetime" in str(column.dtype):
        return name, str(column.dtype), column.astype(str).tolist()
    return name, str(column.dtype), values if values.dtype.kind in "biuf" else values.tolist()
