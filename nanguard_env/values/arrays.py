"""Reading whatever an env returns as numbers."""

import inspect

import numpy as np

# Unlike dot, vdot overflows without a warning. Its dispatch to other libraries is half its cost.
vdot = inspect.unwrap(np.vdot)


def as_numbers(value: object) -> np.ndarray | None:
    """The value as an array of real numbers, or None if it is no such thing."""
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O" and not any(v is None or isinstance(v, str) for v in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return array if array.dtype.kind in "biuf" else None


def number_or_nan(value: object) -> float:
    """The value as a float, or NaN if it is not one number."""
    array = as_numbers(value)
    return float(array.item()) if array is not None and array.size == 1 else np.nan


def widen(array: np.ndarray) -> np.ndarray:
    """A float64 copy."""
    with np.errstate(all="ignore"):  # a signalling NaN warns even when it is only cast
        return array.astype(np.float64)


def describe(value: object) -> str:
    """What a malformed value is, for a message."""
    return "None" if value is None else f"a {type(value).__name__}"
