"""The numbers inside whatever an env computes with."""

import types
from collections import deque
from collections.abc import Iterator
from numbers import Real
from pathlib import PurePath
from typing import Any

import numpy as np

from ...values import is_torch

CONTAINERS: Any = (list, tuple, deque, dict, set, type({}.values()))
_MAX_ITEMS = 100_000
_INERT = (
    str | bytes | slice | range | type | PurePath | np.dtype | np.generic | np.ndarray
    | np.random.Generator | np.random.RandomState | types.ModuleType | types.EllipsisType | None
)  # fmt: skip


def is_pandas(value: Any) -> bool:
    """Whether it is a DataFrame or a Series."""
    return type(value).__module__.startswith("pandas") and hasattr(value, "iloc")


def table_behind(value: Any) -> Any:
    """For `table.loc`, `array.flat` and the like, the table; otherwise the value."""
    if isinstance(value, np.flatiter):
        return value.base
    table = getattr(value, "obj", None) if type(value).__module__.startswith("pandas") else None
    return table if is_pandas(table) and not is_pandas(value) else value


def is_number(value: Any) -> bool:
    """Whether it is a number, or an array, tensor or pandas table of them."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, float | int | complex) or is_pandas(value) or is_torch(value)


def numbers_in(value: Any, at: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each number or array in a value, with its position among the containers around it."""
    if is_number(value):
        yield at, value
    elif isinstance(value, CONTAINERS) and len(at) < 4 and len(value) <= _MAX_ITEMS:
        for position, item in enumerate(value.values() if isinstance(value, dict) else value):
            yield from numbers_in(item, (*at, position))


def as_floats(number: Any) -> np.ndarray:
    """A float64 copy. A complex number, as from `(-8) ** 0.5`, counts as NaN."""
    with np.errstate(all="ignore"):
        if isinstance(number, complex):
            return np.array(np.nan)
        if isinstance(number, int):
            return np.array(float(min(max(number, -(10**300)), 10**300)))
        if is_torch(number):
            number = number.detach().cpu().double().numpy()
        if not is_pandas(number):
            return np.array(number, dtype=np.float64)
        try:
            return number.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
        except (TypeError, ValueError):  # some of it is text or dates, which count as 0
            if number.ndim == 2:
                return np.stack([as_floats(column) for _, column in number.items()], axis=1)
            return np.array([v if isinstance(v, Real) else 0.0 for v in number], float)


def is_transparent(value: Any, depth: int = 0) -> bool:
    """Whether we can see every number that it holds."""
    if isinstance(value, CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        small = depth < 4 and len(value) <= _MAX_ITEMS
        return small and all(is_transparent(item, depth + 1) for item in items)
    if isinstance(value, types.GeneratorType):
        return value.gi_code.co_name == "<genexpr>"  # those report what they yield
    inert = isinstance(value, _INERT) and getattr(value, "dtype", "") != "O"
    return inert or is_number(table_behind(value)) or type(value).__name__ in ("dtype", "device")


def show(value: Any, digits: int = 6) -> str:
    """A value on one short line."""
    if is_pandas(value := table_behind(value)) or is_torch(value):
        value = as_floats(value)
    if isinstance(value, np.ndarray | np.generic):
        formatter: Any = {"float_kind": lambda number: f"{number:.{digits}g}"}
        text = np.array2string(np.asarray(value), separator=", ", threshold=12, formatter=formatter)
    elif isinstance(value, float):
        text = f"{value:.{digits}g}"
    else:
        text = repr(value)
    text = " ".join(text.split())
    return text if len(text) <= 160 else f"{text[:157]}..."
