"""Swaps the code of the user's functions, for a while, for a twin that reports to a tracer."""

import ast
import contextlib
import functools
import gc
import linecache
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any, NamedTuple

import numpy as np

from ...patches import StandIn
from ...user_code import UserCode, file_of
from .rewriter import HOOKS, Rewriter, compares_by_identity

_REWRITTEN_ASSERT = "@pytest_ar"  # pytest's form of an assert does what the source says
_HOLDERS: dict[type, tuple[str, ...]] = {  # of functions, with the attributes that have those
    MethodType: ("__func__",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    functools.cached_property: ("func",),
    functools.partial: ("func",),
    np.vectorize: ("pyfunc",),
    type(functools.cache(len)): ("__wrapped__",),
}


class _Compiled(NamedTuple):
    """One file's functions, by `_identity`. It has none that shares that with another."""

    plain: dict[object, list[CodeType]]  # in each way that Python may have compiled it
    twins: dict[object, CodeType]
    compares_by_identity: bool


class Instrumenter:
    """It has a twin for each function that it has met or heard. `files` are theirs."""

    def __init__(self, hooks: object, user_code: UserCode, limit: float) -> None:
        """Literals beyond `limit` are reported, too."""
        self.files: set[str] = set()
        self.compares_by_identity = False  # some code in them tells one NaN from another
        self._hooks, self._user_code, self._limit = hooks, user_code, limit
        self._compiled = functools.cache(self._compile)
        self._codes: weakref.WeakKeyDictionary[FunctionType, tuple[CodeType, CodeType]]
        self._codes = weakref.WeakKeyDictionary()  # each function's own, and its twin
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()  # functions and classes
        self._is_swapped = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Add each file of the user's that runs within this. Under a profiler, add them all."""
        ran: dict[tuple[str, int], dict[str, Any]] = {}

        def hear(frame: FrameType, event: str, _: object) -> None:
            if event == "call":
                ran[frame.f_code.co_filename, id(frame.f_globals)] = frame.f_globals

        if profiler := sys.getprofile():  # which could not be put back
            functions = (one for one in gc.get_objects() if type(one) is FunctionType)
            ran = {(f.__code__.co_filename, id(f.__globals__)): f.__globals__ for f in functions}
        else:
            sys.setprofile(hear)
        try:
            yield
        finally:
            if not profiler:
                sys.setprofile(None)
            self._search({key: space for key, space in ran.items() if key[0] in self._user_code})

    def meet(self, value: Any) -> None:
        """Take in a function, or the methods of an object's class, before any of them runs."""
        kind = type(value)
        if kind is FunctionType:
            self._add(value)
        elif issubclass(kind, StandIn):
            self.meet(value.original)
        elif kind in _HOLDERS:
            for name in _HOLDERS[kind]:
                self.meet(getattr(value, name))
        elif (kind := value if issubclass(kind, type) else kind) not in self._met:
            self._met.add(kind)
            for member in [one for base in kind.__mro__ for one in vars(base).values()]:
                if issubclass(type(member), FunctionType | StandIn) or type(member) in _HOLDERS:
                    self.meet(member)

    def made(self, function: FunctionType) -> None:
        """A twin has made this function, which must not keep the twin's code for good."""
        twin = function.__code__
        if own := self._compiled(twin.co_filename).plain.get(_identity(twin)):
            self._codes[function] = own[0], twin
            function.__code__ = twin if self._is_swapped else own[0]

    @contextlib.contextmanager
    def swapped(self) -> Iterator[None]:
        """While this lasts, those functions run their reporting form."""
        self._is_swapped = True
        try:
            for function, (own, twin) in list(self._codes.items()):
                if function.__code__ is own:  # or somebody has reloaded it
                    function.__code__ = twin
            yield
        finally:
            self._is_swapped = False
            for function, (own, twin) in list(self._codes.items()):
                if function.__code__ is twin:
                    function.__code__ = own

    def reports(self, callee: object) -> bool:
        """Whether it is a function or method that has a twin."""
        function = callee.__func__ if type(callee) is MethodType else callee
        return type(function) is FunctionType and function in self._codes

    def names(self) -> set[str]:
        """The globals, attributes and modules that the functions in `files` name."""
        codes = (code for file in self.files for code in self._compiled(file).twins.values())
        return {name for code in codes if code.co_name != "<module>" for name in code.co_names}

    def _search(self, spaces: dict[tuple[str, int], dict[str, Any]]) -> None:
        """The globals of each file lead to its functions. That is slow, but misses none."""
        files = {file for file, _ in spaces}
        for function in gc.get_referrers(*spaces.values()):
            if type(function) is FunctionType and function.__code__.co_filename in files:
                self._add(function)
        self.files |= files

    def _add(self, function: FunctionType) -> None:
        if function in self._met or function in self._codes:
            return
        self._met.add(function)
        if wrapped := vars(function).get("__wrapped__"):  # as by `torch.no_grad`
            self.meet(wrapped)
        if (file := file_of(function)) not in self._user_code:
            return
        self._pair(function)
        if file not in self.files:
            self.files.add(file)
            for value in list(function.__globals__.values()):  # a library may call their methods
                if issubclass(type(value), type) and value.__module__ == function.__module__:
                    self.meet(value)

    def _pair(self, function: FunctionType) -> None:
        """The file may have been edited since it was imported, and then it has no true twin."""
        own, compiled = function.__code__, self._compiled(file_of(function))
        if (twin := compiled.twins.get(_identity(own))) is None:
            return
        is_as_written = _behaviour(own) in map(_behaviour, compiled.plain[_identity(own)])
        if is_as_written or any(_REWRITTEN_ASSERT in one.co_names for one in _nested(own)):
            self._codes[function] = own, twin
            function.__code__ = twin if self._is_swapped else own

    def _compile(self, file: str) -> _Compiled:
        linecache.checkcache(file)
        try:
            compiled = _compile(file, "".join(linecache.getlines(file)), self._limit)
        except (SyntaxError, ValueError, RecursionError):
            return _Compiled({}, {}, False)
        self.compares_by_identity |= compiled.compares_by_identity
        hooks = {HOOKS: self._hooks}
        twins = {key: _with_constants(code, hooks) for key, code in compiled.twins.items()}
        return compiled._replace(twins=twins)


@functools.lru_cache(64)  # a folder of incidents is traced through the same few files
def _compile(file: str, source: str, limit: float) -> _Compiled:
    def codes_of(tree: ast.Module) -> CodeType:
        return compile(tree, file, "exec", dont_inherit=True)

    tree, rewriter = ast.parse(source), Rewriter(file, limit)
    # A notebook compiles each statement by itself, which gives other bytecode.
    modules = [tree, *(ast.Module([statement], []) for statement in tree.body)]
    plain = _by_identity(code for module in modules for code in _nested(codes_of(module)))
    by_identity = compares_by_identity(tree)
    reporting = codes_of(ast.fix_missing_locations(rewriter.visit(tree)))
    found = _by_identity(_nested(_with_constants(reporting, rewriter.sites)))
    twins = {key: some[0] for key, some in found.items() if len(some) == 1 and key in plain}
    return _Compiled({key: plain[key] for key in twins}, twins, by_identity)


def _with_constants(code: CodeType, objects: Mapping[str, object]) -> CodeType:
    """A syntax tree can hold no objects, so it has a text in place of each."""

    def replaced(constant: object) -> object:
        if isinstance(constant, CodeType):
            return _with_constants(constant, objects)
        return objects.get(constant, constant) if isinstance(constant, str) else constant

    return code.replace(co_consts=tuple(map(replaced, code.co_consts)))


def _by_identity(codes: Iterable[CodeType]) -> dict[object, list[CodeType]]:
    found: dict[object, list[CodeType]] = {}
    for code in codes:
        found.setdefault(_identity(code), []).append(code)
    return found


def _identity(code: CodeType) -> object:
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return code.co_name, code.co_firstlineno, code.co_freevars, parameters


def _behaviour(code: Any) -> object:
    if not isinstance(code, CodeType):
        return type(code), code
    return code.co_code, code.co_names, tuple(map(_behaviour, code.co_consts))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
