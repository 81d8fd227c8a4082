"""The source of a frame, and the values of its expressions."""

import ast
from collections import ChainMap
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np

from ..user_code import block_around, file_of, parsed_file
from ..values import is_torch


def is_global(frame: FrameType) -> bool:
    """Whether it runs a script's or a module's own statements."""
    return frame.f_code.co_name == "<module>"


def nodes_of(frame: FrameType, line: int) -> Iterator[Any]:
    """Those of the frame's own function or module, and not of the functions within that."""
    file = file_of(frame)
    scope = (
        parsed_file(file) if is_global(frame) else block_around(ast.FunctionDef, file, line, line)
    )
    left = list(reversed(scope.body)) if scope else []
    while left:
        if not isinstance(node := left.pop(), ast.FunctionDef | ast.ClassDef | ast.Lambda):
            yield node
            left += reversed(list(ast.iter_child_nodes(node)))


def calls_until(frame: FrameType, line: int) -> list[ast.Call]:
    """Those that begin on this line or above it."""
    return [n for n in nodes_of(frame, line) if isinstance(n, ast.Call) and n.lineno <= line]


def assignments_of(frame: FrameType, line: int) -> list[Any]:
    """Those of the function that has this line."""
    return [n for n in nodes_of(frame, line) if isinstance(n, ast.Assign | ast.AugAssign)]


def names_in(*nodes: ast.AST) -> set[str]:
    """Those of the variables that they mention."""
    return {part.id for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name)}


def targets_of(node: ast.Assign | ast.AugAssign) -> set[str]:
    """The names on its left side."""
    return names_in(*node.targets) if isinstance(node, ast.Assign) else names_in(node.target)


def arguments_of(call: ast.Call, frame: FrameType) -> tuple[list[Any], dict[str, Any]]:
    """Their values, by position and by keyword."""
    keywords: dict[str, Any] = {}
    for one in call.keywords:
        keywords |= {one.arg: value_of(one.value, frame)} if one.arg else value_of(one.value, frame)
    return [value_of(one, frame) for one in call.args], keywords


def value_of(node: Any, frame: FrameType) -> Any:
    """It raises for any call but one that only computes."""
    match node:
        case ast.Name():
            return ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)[node.id]
        case ast.Attribute():
            return getattr(value_of(node.value, frame), node.attr)
        case ast.Subscript():
            return value_of(node.value, frame)[value_of(node.slice, frame)]
        case ast.Call() if _only_converts(function := value_of(node.func, frame)):
            args, keywords = arguments_of(node, frame)
            return function(*args, **keywords)
    return ast.literal_eval(node)


def _only_converts(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    is_of_numbers = is_torch(owner) or isinstance(owner, np.ndarray)
    is_of_library = str(getattr(function, "__module__", "")) in ("torch", "numpy")
    return (is_of_numbers or is_of_library) and not function.__name__.endswith("_")
