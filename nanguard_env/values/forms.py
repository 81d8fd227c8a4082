"""What a form will cost to unpack, known before any of that is spent."""

import math

import numpy as np

from .packed import Form

_OBJECT_BYTES, _NUMBER_BYTES, _MAX_DEPTH = 130, 50, 64


def footprint(form: Form, depth: int = 0) -> int:
    """About how much memory a value of this form takes, once it is unpacked.

    Raises ValueError for a form that `pack` does not make, since a file can hold any.
    """
    match form:
        case ("none",) | ("python", "?" | "q" | "d"):
            return _NUMBER_BYTES
        case ("array" | "scalar", str(dtype), tuple(shape)) if _is_array(dtype, shape):
            # An empty array can still have very many rows.
            return _OBJECT_BYTES + np.dtype(dtype).itemsize * math.prod(filter(None, shape))
        case ("numbers", "list" | "tuple", "q" | "d", int(count)) if count >= 0:
            return _OBJECT_BYTES + _NUMBER_BYTES * count
        case ("text" | "path" | "bigint" | "unstored", int(count)) if count >= 0:
            return _OBJECT_BYTES + 4 * count
        case ("list" | "tuple" | "graph" | "dict", tuple(items), *_) if depth < _MAX_DEPTH:
            return _OBJECT_BYTES + sum(footprint(item, depth + 1) for item in items)
    raise ValueError("bad form")


def _is_array(dtype: str, shape: tuple[object, ...]) -> bool:
    is_shape = len(shape) <= 64 and all(type(n) is int and 0 <= n < 2**63 for n in shape)
    return is_shape and len(dtype) <= 4 and np.dtype(dtype).kind in "biufc"
