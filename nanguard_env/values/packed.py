"""Immutable copies of values: a form that says what the value was, and its raw bytes.

An env that reuses its buffers cannot reach a packed value, and one goes to disk with no pickle.
docs/format.md lists the forms, which are part of the file format.
"""

import contextlib
import functools
import math
import operator
import struct
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from gymnasium.spaces import GraphInstance

from .arrays import unmasked

Form = tuple[Any, ...]
Packed = tuple[Form, bytes]

NONE: Packed = (("none",), b"")
_PYTHON_CODES = {bool: "?", int: "q", float: "d"}
_NUMPY_CODES = {np.bool_: "?", np.int8: "b", np.int16: "h", np.int32: "i", np.int64: "q"}
_NUMPY_CODES |= {np.uint8: "B", np.uint16: "H", np.uint32: "I", np.float32: "f", np.float64: "d"}
_SCALARS: dict[type, tuple[Form, str]] = {k: (("python", v), v) for k, v in _PYTHON_CODES.items()}
_SCALARS |= {k: (("scalar", np.dtype(k).str, ()), v) for k, v in _NUMPY_CODES.items()}
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple, "graph": lambda v: GraphInstance(*v)}
_KEYS = str | int | np.integer  # those that come back as they were
_MAX_DEPTH = 16
_name_of = functools.lru_cache(maxsize=64)(operator.attrgetter("str"))  # NumPy builds it anew


class Unstored(str):
    """Stands for a value that only pickle could hold. Its text is the name of the type."""


_EXACT = {bool, int, float, str, list, tuple, dict, OrderedDict, np.ndarray, Unstored}
_TEXTS: dict[str, Any] = {"text": str, "path": Path, "unstored": Unstored}
_TEXTS["bigint"] = lambda text: int(text, 16)


def pack(value: object, exact: bool = False, depth: int = 0) -> Packed:
    """Unless `exact`, a value that only acts like an array, list or number comes back as one."""
    if value is None:
        return NONE
    if type(value) is np.ndarray and value.dtype.kind in "biufc":  # the commonest comes first
        return ("array", _name_of(value.dtype), value.shape), value.tobytes()
    if exact and type(value) not in _EXACT and not isinstance(value, np.generic | PurePath):
        return _text("unstored", type(value).__name__)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        tag = "array" if isinstance(value, np.ndarray) else "scalar"
        array = unmasked(value)
        return (tag, array.dtype.str, array.shape), array.tobytes()
    if isinstance(value, int) and value.bit_length() > 63:
        return _text("bigint", hex(value))
    for kind, code in _PYTHON_CODES.items():
        if isinstance(value, kind):
            return ("python", code), struct.pack(f"<{code}", value)
    if isinstance(value, str):
        return _text("unstored" if isinstance(value, Unstored) else "text", value)
    if isinstance(value, PurePath):
        return _text("path", str(value))
    if depth < _MAX_DEPTH:
        if isinstance(value, Mapping) and (not exact or all(isinstance(k, _KEYS) for k in value)):
            return join(value, [pack(item, exact, depth + 1) for item in value.values()])
        if isinstance(value, list | tuple):
            return _sequence(value, exact, depth)
        with contextlib.suppress(Exception):  # it can be anything
            array = unmasked(value)
            if not exact and (array.ndim or array.dtype.kind in "biufc"):
                numeric = array.dtype.kind in "biufc"
                return pack(array if numeric else array.tolist(), exact, depth + 1)
    return _text("unstored", type(value).__name__)


def join(keys: Iterable[object], parts: Iterable[Packed]) -> Packed:
    """A packed dict, from values that are packed already."""
    names, forms, datas = [], [], []
    for key, (form, data) in zip(keys, parts, strict=True):
        names.append(key if type(key) is str else plain_key(key))
        forms.append(form)
        datas.append(data)
    return ("dict", tuple(forms), tuple(names)), b"".join(datas)


def plain_key(key: object) -> Hashable:
    """A dict's key, as a file can hold it."""
    if isinstance(key, tuple):
        return tuple(map(plain_key, key))
    return int(key) if isinstance(key, int | np.integer) else str(key)


def unpack(packed: Packed) -> Any:
    """A new copy of the value that was packed."""
    form, data = packed
    tag = form[0]
    if tag == "none":
        return None
    if tag in ("array", "scalar"):
        array = np.frombuffer(data, form[1]).reshape(form[2]).copy()
        return array if tag == "array" else array[()]
    if tag == "python":
        return struct.unpack(f"<{form[1]}", data)[0]
    if tag == "numbers":
        return _SEQUENCES[form[1]](struct.unpack(f"<{form[3]}{form[2]}", data))
    if tag in _TEXTS:
        return _TEXTS[tag](data.decode(errors="surrogatepass"))
    items, start = [], 0
    for child in form[1]:
        end = start + size(child)
        items.append(unpack((child, data[start:end])))
        start = end
    return dict(zip(form[2], items, strict=True)) if tag == "dict" else _SEQUENCES[tag](items)


def size(form: Form) -> int:
    """How many bytes a value of this form has."""
    tag = form[0]
    if tag == "none":
        return 0
    if tag in ("array", "scalar"):
        return np.dtype(form[1]).itemsize * math.prod(form[2])
    if tag == "python":
        return struct.calcsize(f"<{form[1]}")
    if tag == "numbers":
        return 8 * form[3]
    if tag in _TEXTS:
        return form[1]
    return sum(map(size, form[1]))


def is_whole(form: Form) -> bool:
    """Whether unpacking gives back all of the value."""
    if form[0] == "dict" or form[0] in _SEQUENCES:
        return all(map(is_whole, form[1]))
    return form[0] != "unstored"


def _text(tag: str, text: str) -> Packed:
    data = text.encode(errors="surrogatepass")
    return (tag, len(data)), data


def _sequence(items: Sequence[Any], exact: bool, depth: int) -> Packed:
    tag = "list" if isinstance(items, list) else "tuple"
    tag = "graph" if isinstance(items, GraphInstance) else tag
    types = set(map(type, items))
    if types == {float} or (types == {int} and max(map(abs, items)).bit_length() <= 63):
        code = _PYTHON_CODES[types.pop()]
        return ("numbers", tag, code, len(items)), struct.pack(f"<{len(items)}{code}", *items)
    if types <= _SCALARS.keys():
        form, to_bytes = _mixed(tag, tuple(map(type, items)))
        with contextlib.suppress(struct.error):  # an integer is too large
            return form, to_bytes(*items)
    parts = [pack(item, exact, depth + 1) for item in items]
    return (tag, tuple(part[0] for part in parts)), b"".join(part[1] for part in parts)


@functools.lru_cache(32)
def _mixed(tag: str, types: tuple[type, ...]) -> tuple[Form, Callable[..., bytes]]:
    """The form of numbers of these types, and what packs them at once as `pack` would each."""
    each = [_SCALARS[kind] for kind in types]
    codes = "".join([code for _, code in each])
    return (tag, tuple([form for form, _ in each])), struct.Struct(f"<{codes}").pack
