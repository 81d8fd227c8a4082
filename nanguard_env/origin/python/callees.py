"""What we know about the library functions that an env calls."""

import types
from typing import Any

import numpy as np

from ..source import Site
from .numbers import is_number, is_pandas, table_behind

_MATH = {"builtins", "cmath", "copy", "math", "numpy", "pandas", "scipy", "statistics", "torch"}
_ELEMENTWISE = {
    *("abs", "around", "astype", "clone", "copy", "detach", "exp"),
    *("float", "log", "nan_to_num", "pow", "round", "sqrt", "to_numpy"),
}
_SELECTING = {"clamp", "clip", "fmax", "fmin", "maximum", "minimum"}
_OVERWRITING = {"copy_", "copyto", "fill", "fill_"}
# These change nothing and only move elements, so it is safe to call them again.
_MOVING = {
    *("array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray", "deepcopy", "item"),
    *("float16", "float32", "float64", "double", "half", "Series", "DataFrame"),
    *("tensor", "as_tensor", "Tensor", "FloatTensor", "numpy", "to", "cpu", "contiguous"),
    *("stack", "hstack", "vstack", "dstack", "column_stack", "block"),
    *("cat", "concat", "concatenate", "append", "insert", "delete", "tile", "repeat"),
    *("flatten", "ravel", "reshape", "view", "atleast_1d", "atleast_2d", "roll", "take"),
    *("masked_array", "masked_invalid", "masked_where", "masked_fill"),
}
OBEY_MASKS = {"compressed", "cumsum", "filled", "max", "mean", "min", "prod", "std", "sum", "var"}
_LOADERS = ("read_", "load", "genfromtxt", "fromfile")


def is_math(thing: object) -> bool:
    """Whether it is a module that only computes, or a function of one."""
    owner = getattr(thing, "__self__", None) if callable(thing) else None
    if isinstance(thing, types.ModuleType):
        module = thing.__name__
    elif owner is not None and not isinstance(owner, types.ModuleType):
        module = (owner if isinstance(owner, type) else type(owner)).__module__
    elif callable(thing):
        module = "numpy" if isinstance(thing, np.ufunc) else getattr(thing, "__module__", "")
    else:
        return False
    has_weights = str(module).startswith("torch.nn.modules")
    return str(module).partition(".")[0] in _MATH and not has_weights


def is_namespace(value: object) -> bool:
    """Whether it only says which function is meant, as in `np.add.at` or `rng.shuffle`."""
    kinds = types.ModuleType | np.ufunc | np.random.Generator | np.random.RandomState
    return isinstance(value, kinds)


def outputs(callee: object) -> slice:
    """Which of its unnamed arguments it overwrites. A method's own object is the first."""
    if isinstance(callee, np.ufunc):
        return slice(callee.nin, None)
    overwrites_first = is_math(callee) and getattr(callee, "__name__", "") in _OVERWRITING
    return slice(1 if overwrites_first else 0)


def is_loader(callee: object) -> bool:
    """Whether it reads data from a file."""
    return str(getattr(callee, "__name__", "")).startswith(_LOADERS)


def state_of(callee: object) -> list[Any]:
    """What a SciPy object, such as an interpolator, computes from besides its arguments."""
    owner = getattr(callee, "__self__", callee)
    return list(vars(owner).values()) if is_scipy_object(owner) else []


def is_scipy_object(value: Any) -> bool:
    """Whether it is an instance of one of SciPy's classes."""
    return type(value).__module__.startswith("scipy") and hasattr(value, "__dict__")


def how(site: Site, callee: object, arguments: list[Any]) -> str:
    """How the operation moves elements, in the terms of `provenance.inherited`."""
    name = str(getattr(callee, "__name__", ""))
    is_ufunc = isinstance(callee, np.ufunc) and callee.signature is None
    is_elementwise = site.kind == "arithmetic" or is_ufunc or name in _ELEMENTWISE | _OVERWRITING
    if (is_elementwise or name in _SELECTING) and not _line_up(arguments):
        return "aligning"
    if name in _SELECTING:
        return "selecting"
    if is_elementwise:
        return "elementwise"
    on_table = bool(arguments) and is_pandas(table_behind(arguments[0])) and callee is not None
    omits = any(isinstance(argument, str) and argument == "omit" for argument in arguments)
    if on_table or omits or name.startswith("nan"):
        return "skipping"
    if site.kind == "matmul":
        return "dot"
    if name == "where" and is_number(getattr(callee, "__self__", None)):
        return "a method that takes its arguments in another order"
    owner = getattr(callee, "__self__", None)
    is_function = owner is None or isinstance(owner, types.ModuleType)
    is_on_numbers = is_number(owner) and bool(arguments) and arguments[0] is owner
    is_moving = name in _MOVING and is_math(callee) and (is_function or is_on_numbers)
    return "moving" if is_moving else name


def _line_up(arguments: list[Any]) -> bool:
    """Whether elements meet by position. pandas pairs them by their labels."""
    tables = sorted(filter(is_pandas, arguments), key=lambda table: table.ndim)
    pairs = (zip(one.axes[::-1], tables[-1].axes[::-1], strict=False) for one in tables[:-1])
    return all(own.equals(other) for pair in pairs for own, other in pair)
