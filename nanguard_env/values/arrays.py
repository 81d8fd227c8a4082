"""Reading whatever an env returns as numbers."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np

from .tensors import on_host

# Unlike dot, vdot overflows without a warning. Its dispatch to other libraries is half its cost.
vdot = inspect.unwrap(np.vdot)


FLOAT_ERRORS = FloatingPointError, RuntimeWarning
"""What arithmetic raises under `np.seterr(all="raise")`, or when warnings are errors."""
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def quietly(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keeps our own arithmetic out of the user's error state. Too slow for a healthy step."""

    @functools.wraps(function)
    def quiet(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return quiet


def unmasked(value: object) -> np.ndarray:
    """The array that a trainer reads: the data under any mask, but NaN for one masked number."""
    try:
        array = np.asarray(value)
    except (TypeError, RuntimeError):  # a tensor on a GPU, with a gradient, or in bfloat16
        array = np.asarray(on_host(value))
    is_subclass = array is not value and isinstance(value, np.ndarray)
    if is_subclass and array.size == 1 and np.ma.is_masked(value):
        return np.full(array.shape, np.nan)
    return array


def as_numbers(value: object) -> np.ndarray | None:
    """The value as an array of real numbers, or None if it is no such thing."""
    try:
        array = unmasked(value)
        if array.dtype.kind == "O" and not any(v is None or isinstance(v, str) for v in array.flat):
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError, RuntimeError, Warning):
        return None
    return array if array.dtype.kind in "biuf" else None


def number_or_nan(value: object) -> float:
    """The value as a float, or NaN if it is not one number."""
    array = as_numbers(value)
    return float(array.item()) if array is not None and array.size == 1 else np.nan


@quietly
def total_or_nan(value: object) -> float:
    """The sum of its numbers, or NaN if it has none."""
    array = as_numbers(value)
    return np.nan if array is None or not array.size else float(array.sum(dtype=np.float64))


def widen(array: np.ndarray) -> np.ndarray:
    """A float64 copy."""
    with np.errstate(all="ignore"):  # a signalling NaN warns even when it is only cast
        return array.astype(np.float64)


def describe(value: object) -> str:
    """What a malformed value is, for a message."""
    return "None" if value is None else f"a {type(value).__name__}"
