"""The user's code that an env can reach: what it consists of, and what it keeps outside."""

import dis
import functools
import os
import sys
import types
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..user_code import UserCode, file_of
from .definitions import Definitions

_MAX_FUNCTIONS = 1000
# These depend on what else was compiled along with a function.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP", "CACHE"}
_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF"}
_NO_STATE = {"metadata", "spec", "render_mode", "_abc_impl", "_is_protocol"}


class Code:
    """Follows the names in an env's methods, through the user's functions and classes."""

    def __init__(self, roots: dict[str, Any], user_code: UserCode) -> None:
        self.user_code = user_code
        self.classes: dict[str, type] = {}
        self.shared: dict[str, tuple[Any, str]] = {}
        """The holder and key of each global, class attribute and closure variable, by a label."""
        self.uses_torch = False
        self.kind = type(roots["self"])
        self._called: set[types.CodeType] = set()  # with the libraries' functions that it names
        self.functions: dict[types.FunctionType, str] = {}  # with the name that calls each
        self._queue: list[types.FunctionType] = []
        for name, layer in roots.items():
            self._add_class(type(layer), f"type({name})")
        self.include(())

    def include(self, things: Iterable[object]) -> None:
        """Take in functions and classes that the env holds, and whatever they lead to."""
        for thing in things:
            self._add(thing, "")
        while self._queue:
            self._follow(self._queue.pop(0))

    def summary(self) -> dict[str, Any]:
        """Plain data, to compare with that of another env."""
        running = self.reached_from("step", "reset")
        words = set().union(*map(_words, self._called), *map(vars, self.classes.values()))
        return {
            "definitions": self.definitions().as_array(),
            "written": sorted({name for one in running for name in _names(one.__code__)[1]}),
            "class": self.kind.__name__,
            "bases": len(self.kind.__mro__),
            "words": np.array(sorted(zlib.crc32(word.encode()) for word in words), np.uint32),
        }

    def definitions(self) -> Definitions:
        """Those of its classes and functions. With no source, as in a REPL, their bytecode."""
        definitions = Definitions(self.user_code)
        for kind in self.classes.values():
            definitions.add(kind)
        for function in self.functions:
            if not definitions.add(function):
                name = f"{sys.implementation.cache_tag}.{function.__qualname__}"
                definitions.add_checksum(name, bytecode_checksum(function.__code__))
        return definitions

    def reached_from(self, *first: str) -> list[types.FunctionType]:
        names, reached = set(first), list[types.FunctionType]()
        while new := [f for f, n in self.functions.items() if n in names and f not in reached]:
            reached += new
            names.update(name for function in new for name in _names(function.__code__)[0])
        return reached

    def _add(self, thing: Any, name: str) -> bool:
        """Returns whether it is code, and so no data."""
        if isinstance(thing, type):
            self._add_class(thing, thing.__name__)
        elif isinstance(thing, types.FunctionType):
            self._called.add(thing.__code__)
            is_new = thing not in self.functions and len(self.functions) < _MAX_FUNCTIONS
            if is_new and file_of(thing) in self.user_code:
                self.functions[thing] = name
                self._queue.append(thing)
        elif not callable(thing) and not hasattr(type(thing), "__get__"):
            return isinstance(thing, types.ModuleType)
        self.uses_torch |= _is_torch(thing)
        for inner in _wrapped(thing):
            self._add(inner, name)
        return isinstance(thing, type) or not self.user_code.has_class(type(thing))

    def _add_class(self, kind: type, label: str) -> None:
        if self.classes.get(kind.__name__) is kind and not label.startswith("type("):
            return
        bases = list(filter(self.user_code.has_class, kind.__mro__))
        for base in bases:
            self.classes.setdefault(base.__name__, base)
        for base in bases:
            for name, value in list(vars(base).items()):
                if name == "__init_subclass__":  # it has run already, and may lead to every env
                    continue
                is_data = not self._add(value, name) and not name.startswith("__")
                if is_data and name not in _NO_STATE:
                    self.shared.setdefault(f"{label}.{name}", (base, name))

    def _follow(self, function: types.FunctionType) -> None:
        code = function.__code__
        names = _names(code)[0]
        self.uses_torch |= "torch" in names
        file = file_of(function)
        spaces = [(Path(file).stem if os.path.isfile(file) else "global", function.__globals__)]
        for label, space in spaces:
            for name in (name for name in names if name in space and not name.startswith("__")):
                value = space[name]
                self.uses_torch |= _is_torch(value)
                if isinstance(value, types.ModuleType):
                    file, own = vars(value).get("__file__", ""), vars(value)
                    if file and file in self.user_code and all(own is not s for _, s in spaces):
                        spaces.append((Path(file).stem, own))
                    named = (own[name] for name in names if name in own)
                    self._called |= {f.__code__ for f in named if type(f) is types.FunctionType}
                elif not self._add(value, name):
                    self.shared.setdefault(f"{label}.{name}", (space, name))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if cell != types.CellType() and not self._add(cell.cell_contents, name):
                self.shared.setdefault(f"closure.{name}", (cell, "cell_contents"))


def _is_torch(thing: object) -> bool:
    has_name = isinstance(thing, type | types.FunctionType | types.BuiltinFunctionType)
    module = (thing if has_name else type(thing)).__module__
    name = thing.__name__ if isinstance(thing, types.ModuleType) else module
    return str(name).partition(".")[0] == "torch"


def _wrapped(thing: Any) -> list[Any]:
    if isinstance(thing, property):
        return [thing.fget, thing.fset]
    if isinstance(thing, staticmethod | classmethod | types.MethodType):
        return [thing.__func__]
    if isinstance(thing, functools.partial | functools.cached_property):
        return [thing.func]
    own = {} if isinstance(thing, type) else getattr(thing, "__dict__", {})
    return [own["__wrapped__"]] if "__wrapped__" in own else []


@functools.lru_cache(4 * _MAX_FUNCTIONS)
def bytecode_checksum(code: types.CodeType) -> int:
    """Comments and line numbers leave it alone. It changes with the version of Python."""
    parts = []
    for step in (one for one in dis.get_instructions(code) if one.opname not in _INCIDENTAL):
        value = step.argval
        if isinstance(value, types.CodeType):
            value = bytecode_checksum(value)
        elif isinstance(value, frozenset):
            value = sorted(map(ascii, value))
        elif step.opcode in dis.hasjrel or "<locals>" in str(value):
            value = None
        parts.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value))
    return zlib.crc32(ascii(parts).encode())


@functools.lru_cache(4 * _MAX_FUNCTIONS)
def _words(code: object) -> frozenset[str]:
    """The names in it, and its constants that could be names."""
    if isinstance(code, types.CodeType):
        code = (*code.co_names, *code.co_varnames, *code.co_consts)
    if isinstance(code, tuple | frozenset):
        return frozenset().union(*map(_words.__wrapped__, code))
    return frozenset([code] if isinstance(code, str) and code.isidentifier() else [])


@functools.lru_cache(4 * _MAX_FUNCTIONS)
def _names(code: types.CodeType) -> tuple[list[str], set[str]]:
    """Those that it uses, and those that it assigns to."""
    used, stored = [*code.co_names, *code.co_freevars], set()
    for step in dis.get_instructions(code):
        if isinstance(step.argval, types.CodeType):
            inner_used, inner_stored = _names(step.argval)
            used += inner_used
            stored |= inner_stored
        elif step.opname in _STORES:
            stored.add(step.argval)
    return list(dict.fromkeys(used)), stored
