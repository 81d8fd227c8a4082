"""What the frames of an error hold: its models, its envs, and the variables that are bad."""

import ast
import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..origin.outer_wrappers import first_non_finite
from ..origin.source import Site
from ..stack import env_types, is_a
from ..user_code import PACKAGE, file_of, is_library, own_lines
from ..values import is_torch
from .code import (
    arguments_of,
    assignments_of,
    calls_until,
    is_global,
    names_in,
    nodes_of,
    targets_of,
    value_of,
)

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
    """Frames with their lines, outermost first, as an error has come up through them."""

    def __init__(self, frames: Iterable[tuple[FrameType, int]]) -> None:
        self._all = list(frames)
        self.frames = [(frame, line) for frame, line in self._all if not _is_plumbing(frame)]

    def models(self) -> list[Any]:
        """The torch modules that are no part of another."""
        return [one for _, one in self.weights() if _is_model(one)]

    def weights(self) -> list[tuple[str, Any]]:
        """Those modules, and then any parameters, each with the name that holds it."""
        found = self._held(_has_weights)
        parts = {id(p) for _, one in found if _is_model(one) for p in list(one.modules())[1:]}
        whole = [(name, one) for name, one in found if id(one) not in parts]
        return sorted(whole, key=lambda pair: not _is_model(pair[1]))

    def env(self) -> Any:
        """The one that was called last before the error, or else the nearest to it, or None."""
        for call, frame in self._latest_calls():
            if isinstance(call.func, ast.Attribute) and call.func.attr in ("step", "reset"):
                with contextlib.suppress(Exception):
                    if _is_env(env := value_of(call.func.value, frame)):
                        return env
        return self.nearest_env()

    def nearest_env(self) -> Any:
        """The first that the innermost frames hold, or None."""
        return next((env for _, env in self._held(_is_env)), None)

    def last_pass(self) -> tuple[Pass, FrameType] | None:
        """The call of a model that the error came out of, or else the last before it."""
        for frame, line in self.frames:
            for call in calls_until(frame, line):
                if line <= (call.end_lineno or 0) and (found := _pass_of(call, frame, True)):
                    return found, frame
        for call, frame in self._latest_calls():
            if found := _pass_of(call, frame, False):
                return found, frame
        return None

    def has_bad(self) -> bool:
        """Whether a variable or a weight is NaN."""
        with contextlib.suppress(Exception):
            values = [value for frame, _ in self._all for value in frame.f_locals.values()]
            values += [one.detach() for model in self.models() for one in model.parameters()]
            return any(map(_is_nan, values))
        return False

    def first_bad_variable(
        self, frame: FrameType | None, of_weights: bool
    ) -> tuple[str, Site] | None:
        """The only NaN that led to the error, and that came of no model and no other NaN."""
        frame, line = next(one for one in reversed(self.frames) if frame in (None, one[0]))
        used = _leading_to_error(frame, line, of_weights)
        bad = {name for name, value in frame.f_locals.items() if name in used and _is_nan(value)}
        latest: dict[str, Any] = {}
        for node in sorted(assignments_of(frame, line), key=lambda one: one.lineno <= line):
            latest |= dict.fromkeys(bad & targets_of(node), node)
        firsts = [k for k, node in latest.items() if not _mentions(node.value, bad - {k}, frame)]
        if len(firsts) != 1:
            return None
        outer = reversed(self._all[: self._all.index((frame, line))])
        callers = own_lines(outer, lambda file: not is_library(file))
        place = file_of(frame), latest[firsts[0]].lineno
        return firsts[0], Site("call", *place, "", callers=tuple(callers))

    def _latest_calls(self) -> Iterator[tuple[ast.Call, FrameType]]:
        """From the error backwards."""
        for frame, line in reversed(self.frames):
            yield from ((call, frame) for call in reversed(calls_until(frame, line)))

    def _held(self, is_wanted: Callable[[object], bool]) -> list[tuple[str, Any]]:
        """A function's own variables come first, then their attributes, and last a script's."""
        found: dict[int, Any] = {}
        for of_script in (False, True):
            frames = (one for one, _ in self.frames[::-1] if is_global(one) == of_script)
            named = [pair for frame in frames for pair in frame.f_locals.items()]
            for _ in range(_DEPTH + 1):
                for name, one in named:
                    if is_wanted(one):
                        found.setdefault(id(one), (name, one))
                named = [part for _, one in named if not is_wanted(one) for part in _parts(one)]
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


def _has_weights(value: object) -> bool:
    return _is_model(value) or is_a(value, "torch.nn", "Parameter")


def _is_env(value: object) -> bool:
    batches = gym.vector.VectorEnv, getattr(sys.modules.get(_SB3), "VecEnv", gym.Env)
    has_guard = "_guard" in (own := _attributes(value)) or getattr(own, "guard", None) is not None
    return issubclass(type(value), (*env_types(), *batches)) or has_guard


def _attributes(value: object) -> dict[str, Any]:
    """Without running any code of the value's."""
    with contextlib.suppress(Exception):
        if issubclass(type(own := object.__getattribute__(value, "__dict__")), dict):
            return own
    return {}


def _parts(value: object) -> list[tuple[str, Any]]:
    is_code = issubclass(type(value), type | type(sys))
    return [] if is_code else list(dict.items(_attributes(value)))


def _is_plumbing(frame: FrameType) -> bool:
    library = str(frame.f_globals.get("__name__")).partition(".")[0]
    return library in ("torch", "numpy") or file_of(frame).startswith(PACKAGE)


def _leading_to_error(frame: FrameType, line: int, of_weights: bool) -> set[str]:
    """The names that go into the statement that failed, or else into a model's weights."""
    names: set[str] = set()
    for node in nodes_of(frame, line):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            is_block = hasattr(node, "body")
            names |= names_in(getattr(node, "test", ast.Pass()) if is_block else node)
        elif of_weights and isinstance(node, ast.Assign | ast.AugAssign | ast.Expr):
            names |= names_in(node) if _mentions(node, set(), frame) else set()
    assignments = assignments_of(frame, line)
    for _ in assignments:
        names |= names_in(*(one.value for one in assignments if targets_of(one) & names))
    return names


def _mentions(node: ast.AST, names: set[str], frame: FrameType) -> bool:
    """Whether it has one of the names, a model or a weight."""
    for part in ast.walk(node):
        with contextlib.suppress(Exception):
            is_name = isinstance(part, ast.Name | ast.Attribute)
            if is_name and (
                getattr(part, "id", "") in names or _has_weights(value_of(part, frame))
            ):
                return True
    return False


def _pass_of(call: ast.Call, frame: FrameType, has_failed: bool) -> Pass | None:
    """A call that has returned is taken only if it is a forward pass, which is safe to repeat."""
    try:
        function = value_of(call.func, frame)
        is_forward = has_failed or getattr(function, "__name__", "").startswith("forward")
        if not (_is_model(function) or (is_forward and _is_model(function.__self__))):
            return None
        found = Pass(function, *arguments_of(call, frame))
        first = [*found.args, *found.keywords.values()][0]
    except Exception:
        return None
    return found if is_torch(first) or isinstance(first, np.ndarray | Mapping) else None
