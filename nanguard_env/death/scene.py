"""What the frames of an error hold: its models, its envs, and the variables that are bad."""

import ast
import contextlib
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..origin.outer_wrappers import first_non_finite
from ..origin.source import Site
from ..stack import env_types, is_a
from ..user_code import PACKAGE, block_around, file_of, is_library, own_lines, parsed_file
from ..values import is_torch

_SB3 = "stable_baselines3.common.vec_env"
_DEPTH = 2  # of attributes, as in `self.model.policy`


class Pass(NamedTuple):
    """A call of a model."""

    function: Callable[..., Any]
    args: list[Any]
    keywords: dict[str, Any]

    def bad_input(self) -> str | None:
        """Such as "NaN in observation[1]". Only its first argument is sure to be that."""
        first = [*self.args, *self.keywords.values()][0]
        return bad_element(first.get("obs", first) if isinstance(first, Mapping) else first)


class Scene:
    """The frames that an error has come up through, less torch's and ours."""

    def __init__(self, error: BaseException) -> None:
        self._all = list(traceback.walk_tb(error.__traceback__))
        self.frames = [(frame, line) for frame, line in self._all if not _is_plumbing(frame)]

    def models(self) -> list[Any]:
        """The torch modules that are no part of another."""
        found = self._held(_is_model)
        parts = {id(part) for model in found for part in list(model.modules())[1:]}
        return [model for model in found if id(model) not in parts]

    def env(self) -> Any:
        """The one that is nearest to the error, or None."""
        return next(iter(self._held(_is_env)), None)

    def last_pass(self) -> tuple[Pass, FrameType] | None:
        """The call of a model that the error came out of, or else the last before it."""
        for frame, line in self.frames:
            for call in _calls(frame, line):
                if line <= (call.end_lineno or 0) and (found := _pass_of(call, frame, True)):
                    return found, frame
        for frame, line in reversed(self.frames):
            for call in reversed(_calls(frame, line)):
                if found := _pass_of(call, frame, False):
                    return found, frame
        return None

    def first_bad_variable(self, frame: FrameType | None) -> tuple[str, Site] | None:
        """The only one that is NaN, though neither a model nor another such went into it."""
        frame, line = next(one for one in reversed(self.frames) if frame in (None, one[0]))
        bad = {name for name, value in frame.f_locals.items() if _is_nan(value)}
        latest: dict[str, Any] = {}
        for node in sorted(_assignments(frame, line), key=lambda one: one.lineno <= line):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            names = (getattr(part, "id", "") for one in targets for part in ast.walk(one))
            latest |= dict.fromkeys(bad.intersection(names), node)
        firsts = [k for k, node in latest.items() if not _mentions(node.value, bad - {k}, frame)]
        if len(firsts) != 1:
            return None
        outer = reversed(self._all[: self._all.index((frame, line))])
        callers = own_lines(outer, lambda file: not is_library(file))
        place = file_of(frame), latest[firsts[0]].lineno
        return firsts[0], Site("call", *place, "", callers=tuple(callers))

    def _held(self, is_wanted: Callable[[object], bool]) -> list[Any]:
        """A function's own variables come first, then their attributes, and last a script's."""
        found: dict[int, Any] = {}
        for is_global in (False, True):
            frames = (one for one, _ in self.frames[::-1] if _is_global(one) == is_global)
            values = [value for frame in frames for value in frame.f_locals.values()]
            for _ in range(_DEPTH + 1):
                found |= {id(one): one for one in values if is_wanted(one)}
                values = [part for one in values if not is_wanted(one) for part in _parts(one)]
        return list(found.values())


def bad_element(value: object) -> str | None:
    """The first that is not finite in a batch of observations."""
    return first_non_finite(_on_host(value), "observation", rows=_rows(value))


def _rows(value: Any) -> int:
    return int(isinstance(value, Mapping) or len(getattr(value, "shape", ())) > 1)


def _on_host(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _on_host(part) for key, part in value.items()}
    return value.detach().cpu().float().numpy() if is_torch(value) else value


def _is_nan(value: Any) -> bool:
    if is_torch(value):
        return not is_a(value, "torch.nn", "Parameter") and bool(value.isnan().any())
    is_number = isinstance(value, float | np.floating | np.ndarray)
    return is_number and np.asarray(value).dtype.kind == "f" and bool(np.isnan(value).any())


def _is_model(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("torch.nn"), "Module", ()))


def _is_env(value: object) -> bool:
    batches = gym.vector.VectorEnv, getattr(sys.modules.get(_SB3), "VecEnv", gym.Env)
    return issubclass(type(value), (*env_types(), *batches)) or "_guard" in _attributes(value)


def _attributes(value: object) -> dict[str, Any]:
    """Without running any code of the value's."""
    with contextlib.suppress(Exception):
        if type(own := object.__getattribute__(value, "__dict__")) is dict:
            return own
    return {}


def _parts(value: object) -> list[Any]:
    is_code = issubclass(type(value), type | type(sys))
    return [] if is_code else list(_attributes(value).values())


def _is_global(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _is_plumbing(frame: FrameType) -> bool:
    library = str(frame.f_globals.get("__name__")).partition(".")[0]
    return library in ("torch", "numpy") or file_of(frame).startswith(PACKAGE)


def _nodes(frame: FrameType, line: int) -> Iterator[Any]:
    """Those of the frame's own function or module, and not of the functions within that."""
    file = file_of(frame)
    scope = (
        parsed_file(file) if _is_global(frame) else block_around(ast.FunctionDef, file, line, line)
    )
    left = list(reversed(scope.body)) if scope else []
    while left:
        if not isinstance(node := left.pop(), ast.FunctionDef | ast.ClassDef | ast.Lambda):
            yield node
            left += reversed(list(ast.iter_child_nodes(node)))


def _calls(frame: FrameType, line: int) -> list[ast.Call]:
    return [n for n in _nodes(frame, line) if isinstance(n, ast.Call) and n.lineno <= line]


def _assignments(frame: FrameType, line: int) -> list[Any]:
    return [n for n in _nodes(frame, line) if isinstance(n, ast.Assign | ast.AugAssign)]


def _mentions(node: ast.expr, names: set[str], frame: FrameType) -> bool:
    """Whether it has one of the names, or a model."""
    for part in ast.walk(node):
        with contextlib.suppress(Exception):
            is_name = isinstance(part, ast.Name | ast.Attribute)
            if is_name and (getattr(part, "id", "") in names or _is_model(_value(part, frame))):
                return True
    return False


def _pass_of(call: ast.Call, frame: FrameType, has_failed: bool) -> Pass | None:
    """A call that has returned is taken only if it is a forward pass, which is safe to repeat."""
    try:
        function = _value(call.func, frame)
        is_forward = has_failed or getattr(function, "__name__", "").startswith("forward")
        if not (_is_model(function) or (is_forward and _is_model(function.__self__))):
            return None
        found = Pass(function, *_arguments(call, frame))
        first = [*found.args, *found.keywords.values()][0]
    except Exception:
        return None
    return found if is_torch(first) or isinstance(first, np.ndarray | Mapping) else None


def _arguments(call: ast.Call, frame: FrameType) -> tuple[list[Any], dict[str, Any]]:
    keywords: dict[str, Any] = {}
    for one in call.keywords:
        keywords |= {one.arg: _value(one.value, frame)} if one.arg else _value(one.value, frame)
    return [_value(one, frame) for one in call.args], keywords


def _value(node: Any, frame: FrameType) -> Any:
    """It raises for any call but one that only computes."""
    match node:
        case ast.Name():
            return ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)[node.id]
        case ast.Attribute():
            return getattr(_value(node.value, frame), node.attr)
        case ast.Subscript():
            return _value(node.value, frame)[_value(node.slice, frame)]
        case ast.Call() if _only_converts(function := _value(node.func, frame)):
            args, keywords = _arguments(node, frame)
            return function(*args, **keywords)
    return ast.literal_eval(node)


def _only_converts(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    is_of_numbers = is_torch(owner) or isinstance(owner, np.ndarray)
    is_of_library = str(getattr(function, "__module__", "")) in ("torch", "numpy")
    return (is_of_numbers or is_of_library) and not function.__name__.endswith("_")
