"""Copies of an env's arguments as plain data. A config object or a table becomes a tagged dict."""

import argparse
import contextlib
import dataclasses
import enum
import re
import sys
import types
from typing import Any

import numpy as np

from ..stack import is_a
from ..values import Unstored, is_whole, pack, unpack
from .places import is_importable, place_of
from .user_code import is_library

OBJECT, MEMBER, TABLE = "<object>", "<enum>", "<table>"
SECRET = re.compile(r"passw|secret|token|credential|(api|access|private).?key", re.IGNORECASE)
_MAX_BYTES, _MAX_DEPTH, _MAX_ITEMS = 1_000_000, 6, 1000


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
        packed = pack(_tagged(value, 0), exact=True)
        if len(packed[1]) <= _MAX_BYTES:
            return unpack(packed)
    return Unstored(f"{type(value).__name__} of over {_MAX_BYTES:,} bytes")


def _tagged(value: Any, depth: int) -> Any:
    kind = type(value)
    size = 8 * value.size if is_table(value) else value.nbytes if kind is np.ndarray else 0
    if size > _MAX_BYTES:
        raise OverflowError
    if depth > _MAX_DEPTH or (kind in (dict, list, tuple) and len(value) > _MAX_ITEMS):
        return value
    if kind is dict:
        return {
            key: Unstored("secret") if is_secret(str(key), item) else _tagged(item, depth + 1)
            for key, item in value.items()
        }
    if kind in (list, tuple):
        return kind(_tagged(item, depth + 1) for item in value)
    if isinstance(value, enum.Enum):
        return {MEMBER: place_of(kind), "name": value.name}
    if is_table(value):
        columns = value.items() if value.ndim == 2 else [(value.name, value)]
        index = _column(value.index.name, value.index)
        return {TABLE: value.ndim, "index": index, "columns": [_column(*one) for one in columns]}
    if is_config_class(kind) and hasattr(value, "__dict__"):
        fields = _tagged(dict(vars(value)), depth + 1)
        # One that is left out, such as a device, fails loudly if the env does use it.
        kept = {name: v for name, v in fields.items() if is_whole(pack(v, exact=True)[0])}
        return {OBJECT: place_of(kind), "fields": kept}
    return value


def _column(name: object, column: Any) -> tuple[object, str, Any]:
    values = np.asarray(column)
    if "datetime" in str(column.dtype):
        return name, str(column.dtype), column.astype(str).tolist()
    return name, str(column.dtype), values if values.dtype.kind in "biuf" else values.tolist()
