"""What we know about the library functions that an env calls."""

import re
import types
from typing import Any

import numpy as np

from ..values import is_number, is_pandas, table_behind
from .instrument import Site

_MATH = {"builtins", "cmath", "copy", "math", "numpy", "pandas", "scipy", "statistics", "torch"}
_ELEMENTWISE = {
    *("abs", "around", "astype", "clone", "copy", "detach", "exp", "fillna"),
    *("float", "log", "nan_to_num", "pow", "round", "sqrt", "to_numpy"),
}
_SELECTING = {"clamp", "clip", "fmax", "fmin", "maximum", "minimum"}
_OVERWRITING = {"copy_", "copyto", "fill", "fill_"}
# These lay their inputs end to end, in order.
_LAYOUT = re.compile(
    r"|(as|to|atleast|float|double|half).*|array|Series|DataFrame|tensor|.+Tensor|from_numpy|numpy"
    r"|[hv]?stack|cat|concat(enate)?|append|flatten|ravel|reshape|view|(un)?squeeze|expand_dims"
    r"|list|tuple|dict|deque|OrderedDict|values|item|cpu|contiguous|deepcopy|masked_.*[^_]"
)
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
    return slice(is_math(callee) and getattr(callee, "__name__", "") in _OVERWRITING)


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
    if name in _SELECTING:
        return "selecting"
    if site.kind == "arithmetic" or is_ufunc or name in _ELEMENTWISE or name in _OVERWRITING:
        return "elementwise"
    on_table = bool(arguments) and is_pandas(table_behind(arguments[0])) and callee is not None
    omits = any(isinstance(argument, str) and argument == "omit" for argument in arguments)
    if on_table or omits or name.startswith("nan"):
        return "skipping"
    if site.kind == "matmul":
        return "dot"
    if name == "where" and is_number(getattr(callee, "__self__", None)):
        return "a method that takes its arguments in another order"
    return "layout" if _LAYOUT.fullmatch(name) else name
