"""Recovers arguments that nobody kept, from the code that is calling the guard.

It reads the callers' source and variables, and calls nothing of theirs.
"""

import ast
import collections
import functools
import inspect
import linecache
import operator
import os
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..stack import is_env, layers
from ..user_code import file_of, is_library, parsed
from ..values import Unstored

TRAINING_CALLS = {"learn", "train", "Tuner", "build_algo"}
_MAX_CALLERS = 6
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_UNNAMED = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.VAR_POSITIONAL
_CONVERSIONS = (dict, float, int, len, np.array, Path)
_ARITHMETIC: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class Link(NamedTuple):
    """An argument that is a global of a file."""

    file: str
    name: str


class Arguments(NamedTuple):
    """Those of one call, by parameter. One that cannot be worked out is `Unstored`."""

    values: dict[str, Any]
    links: dict[str, Link]


class Factory(NamedTuple):
    """A top-level function that makes the env, or a global variable that holds it."""

    file: str
    name: str
    arguments: Arguments


class Callers:
    """The user's frames above this one, nearest first. Keep it no longer than they last."""

    def __init__(self) -> None:
        self._frames: list[types.FrameType] = []
        frame: Any = sys._getframe()  # noqa: SLF001
        while (frame := frame.f_back) and len(self._frames) < _MAX_CALLERS:
            if not is_library(file_of(frame)):
                self._frames.append(frame)

    def arguments_of(self, kind: type) -> Arguments | None:
        """Those of the one call of this class that can have led here."""
        for frame in self._frames:
            calls = [call for call in _calls_so_far(frame) if _value(call.func, frame) is kind]
            latest = [call for call in calls if _is_running(call, frame)] or calls
            if len(latest) == 1:
                return _bound(latest[0], kind, frame)
            if latest:
                return None
        return None

    def given_to(self, function: Any, args: Any, keywords: Any) -> Arguments | None:
        """Those of a call that is about to be made. A dict is copied, since it may be emptied."""
        values = _by_name(function, args, keywords)
        if values is None:
            return None
        links = _links(values, self._frames[0]) if self._frames else {}
        return Arguments(
            {k: dict(v) if isinstance(v, dict) else v for k, v in values.items()}, links
        )

    def have_touched(self, env: object) -> bool:
        """Whether one of them has done something to the env since it got it."""
        stack = set(map(id, layers(env)))
        for frame in self._frames:
            names = {name for name, value in frame.f_locals.items() if id(value) in stack}
            for node in _nodes(_scopes(frame)[-1]) if names else ():
                acts = isinstance(node, ast.Expr | ast.Attribute | ast.Subscript)
                acts &= not isinstance(getattr(node, "ctx", None), ast.Load)
                is_past = acts and node.end_lineno < frame.f_lineno
                if is_past and names & {getattr(one, "id", "") for one in ast.walk(node)}:
                    return True
        return False

    def factory(self) -> Factory | None:
        """The function that the guard was called in, or else what gave it the env."""
        if not self._frames:
            return None
        nearest = self._frames[0]
        return _enclosing(nearest) or _feeding(nearest) or _holding(nearest)


def _scopes(frame: types.FrameType) -> list[Any]:
    """The module, and each definition around the frame's code."""
    code = frame.f_code
    tree = parsed("".join(linecache.getlines(file_of(frame))))

    def search(node: ast.AST) -> list[Any] | None:
        for child in ast.iter_child_nodes(node):
            headers = child, *getattr(child, "decorator_list", ())
            lines = [getattr(one, "lineno", 0) for one in headers]
            if lines[0] and not min(lines) <= frame.f_lineno <= getattr(child, "end_lineno", 0):
                continue
            is_scope = isinstance(child, (*_FUNCTIONS, ast.ClassDef))
            name = getattr(child, "name", "<lambda>")
            if is_scope and (name, min(lines)) == (code.co_name, code.co_firstlineno):
                return [child]
            if (inner := search(child)) is not None:
                return [child, *inner] if is_scope else inner
        return None

    return [tree, *(search(tree) or ())]


def _nodes(scope: ast.AST) -> Iterator[Any]:
    for child in ast.iter_child_nodes(scope):
        yield child
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
            yield from _nodes(child)


def _calls_so_far(frame: types.FrameType) -> list[ast.Call]:
    calls = [node for node in _nodes(_scopes(frame)[-1]) if isinstance(node, ast.Call)]
    now = [call.end_lineno or 0 for call in calls if _spans(call, frame.f_lineno)]
    return [call for call in calls if call.lineno <= max(now, default=frame.f_lineno)]


def _spans(node: ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def _is_running(call: ast.Call, frame: types.FrameType) -> bool:
    return call.lineno >= frame.f_lineno or _spans(call, frame.f_lineno)


def _value(node: ast.expr, frame: types.FrameType) -> Any:
    try:
        return _evaluate(node, frame)
    except Exception:
        return Unstored("expression")


def _evaluate(node: Any, frame: types.FrameType) -> Any:
    """It raises for anything that would run the user's code."""
    inner = functools.partial(_evaluate, frame=frame)
    match node:
        case ast.Name():
            return collections.ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)[node.id]
        case ast.Attribute():
            found = inspect.getattr_static(holder := inner(node.value), node.attr)
            if inspect.ismodule(holder) or not hasattr(type(found), "__get__"):
                return found
        case ast.Call() if any(inner(node.func) is pure for pure in _CONVERSIONS):
            args = list(map(inner, node.args))
            if {*map(type, args)} <= {int, float, str, list, tuple, dict}:
                keywords = {one.arg or "": inner(one.value) for one in node.keywords}
                return inner(node.func)(*args, **keywords)
        case ast.Subscript() if type(holder := inner(node.value)) in (dict, list, tuple):
            return holder[inner(node.slice)]
        case ast.List() | ast.Tuple():
            return (list if isinstance(node, ast.List) else tuple)(map(inner, node.elts))
        case ast.Dict():
            return dict(zip(map(inner, node.keys), map(inner, node.values), strict=True))
        case ast.BinOp():
            left, right = inner(node.left), inner(node.right)
            if {type(left), type(right)} <= {int, float}:
                return _ARITHMETIC[type(node.op)](left, right)
    return ast.literal_eval(node)


def _bound(call: ast.Call, callee: Any, frame: types.FrameType) -> Arguments | None:
    try:
        keywords: dict[str, Any] = {}
        for keyword in call.keywords:
            keywords |= (
                {keyword.arg: keyword.value} if keyword.arg else _keywords_in(keyword, frame)
            )
        given = _by_name(callee, call.args, keywords)
    except Exception:
        return None
    if given is None or any(isinstance(node, ast.Starred) for node in given.values()):
        return None
    own = frame.f_locals if frame.f_locals is not frame.f_globals else {}
    links = {
        name: Link(file_of(frame), node.id)
        for name, node in given.items()
        if isinstance(node, ast.Name) and node.id not in own
    }
    values = {k: v.value if type(v) is ast.Constant else _value(v, frame) for k, v in given.items()}
    return Arguments(values, links)


def _by_name(callee: Any, args: Any, keywords: dict[str, Any]) -> dict[str, Any] | None:
    """None if one of them cannot be given by name."""
    signature = inspect.signature(callee)
    given = dict(signature.bind(*args, **keywords).arguments)
    for name, parameter in signature.parameters.items():
        if name in given and parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(name)
        elif name in given and parameter.kind in _UNNAMED:
            return None
    return given


def _links(values: dict[str, Any], frame: types.FrameType) -> dict[str, Link]:
    names = {id(value): name for name, value in frame.f_globals.items()}
    return {k: Link(file_of(frame), names[id(v)]) for k, v in values.items() if id(v) in names}


def _keywords_in(keyword: ast.keyword, frame: types.FrameType) -> dict[str, ast.Constant]:
    return {name: ast.Constant(v) for name, v in dict.items(_evaluate(keyword.value, frame))}


def _enclosing(frame: types.FrameType) -> Factory | None:
    """`def make_env(...)`, or the same around a thunk."""
    functions = _scopes(frame)[1:]
    if not functions or len(functions) > 2 or not isinstance(top := functions[0], ast.FunctionDef):
        return None
    returned = [node.value for node in _nodes(top) if isinstance(node, ast.Return) and node.value]
    if len(functions) == 2:
        thunk = getattr(functions[1], "name", None)
        returned = [v for v in returned if v is functions[1] or getattr(v, "id", "") == thunk]
    if not returned or called_names(top) & TRAINING_CALLS:
        return None
    parameters = top.args
    names = [one.arg for one in (*parameters.args, *parameters.kwonlyargs)]
    required = names[: len(parameters.args) - len(parameters.defaults)]
    # A thunk has only the variables that it uses.
    values = {n: frame.f_locals.get(n) for n in names if n in frame.f_locals or n in required}
    if any(is_env(values[name]) for name in required):
        return None  # it needs the env, and so does not make it
    values |= frame.f_locals.get(parameters.kwarg.arg, {}) if parameters.kwarg else {}
    return Factory(file_of(frame), top.name, Arguments(values, _links(values, frame)))


def _feeding(frame: types.FrameType) -> Factory | None:
    """`guard(make_env(...))`, with a variable in between or not."""
    given: Any = next((call.args[0] for call in _guard_calls(frame)), None)
    if isinstance(given, ast.Name):
        earlier = [
            node.value
            for node in _nodes(_scopes(frame)[-1])
            if isinstance(node, ast.Assign) and (node.end_lineno or 0) < frame.f_lineno
            if getattr(node.targets[0], "id", None) == given.id
        ]
        given = earlier[-1] if earlier else None
    while isinstance(given, ast.Call) and isinstance(given.func, ast.Call):
        given = given.func
    maker = _value(given.func, frame) if isinstance(given, ast.Call) else None
    if not isinstance(maker, types.FunctionType) or not maker.__qualname__.isidentifier():
        return None
    file, arguments = file_of(maker), _bound(given, maker, frame)
    return None if is_library(file) or not arguments else Factory(file, maker.__name__, arguments)


def _holding(frame: types.FrameType) -> Factory | None:
    """`guard(env)` or `env = guard(...)`, at the top level of a script."""
    if frame.f_locals is not frame.f_globals or not os.path.isfile(file_of(frame)):
        return None
    for call in _guard_calls(frame):
        assigned = (
            n for n in _nodes(_scopes(frame)[0]) if type(n) is ast.Assign and n.value is call
        )
        for node in (call.args[0], *(one.targets[0] for one in assigned)):
            if isinstance(node, ast.Name):
                return Factory(file_of(frame), node.id, Arguments({}, {}))
    return None


def _guard_calls(frame: types.FrameType) -> list[ast.Call]:
    calls = [call for call in _calls_so_far(frame) if _spans(call, frame.f_lineno) and call.args]
    return [call for call in calls if getattr(_value(call.func, frame), "__name__", "") == "guard"]


def called_names(node: ast.AST) -> set[str]:
    """The last name of everything that is called in it."""
    callees = (one.func for one in ast.walk(node) if isinstance(one, ast.Call))
    return {getattr(callee, "attr", None) or getattr(callee, "id", "") for callee in callees}
