"""Which source files are the user's, and what is on their lines."""

import ast
import functools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import FrameType, FunctionType
from typing import Any

from .stack import layers

Line = tuple[str, int]  # a file, and the number of a line
PACKAGE = str(Path(__file__).parent) + os.sep
GUARDS = tuple(f"{PACKAGE}{folder}{os.sep}" for folder in ("core", "batch"))  # which call envs
_INTEGRATIONS = f"{PACKAGE}integrations{os.sep}"  # which come between a script and its trainer
# Not from sysconfig, which spells it otherwise under Homebrew and on Windows.
_STANDARD = os.path.dirname(traceback.__file__) + os.sep
_LIBRARIES = (PACKAGE, _STANDARD, "<frozen")
# Cython's frames have the paths that they were built from, such as numpy/random/mtrand.pyx.
_INSTALLED = re.compile(r"(site|dist)-packages|\.(pyx|pxd|pxi)$")


@functools.lru_cache(16_384)  # the shield asks about every loaded module
def is_library(file: str) -> bool:
    """Whether it is Python's, ours, or an installed package's."""
    return file.startswith(_LIBRARIES) or bool(_INSTALLED.search(file))


def file_of(running: FrameType | FunctionType) -> str:
    """Its source file. cloudpickle drops that from code that it sends to a worker."""
    if isinstance(running, FrameType):
        file, space = running.f_code.co_filename, running.f_globals
    else:
        file, space = running.__code__.co_filename, running.__globals__
    return str(space.get("__file__", file)) if file == "<dynamic-code>" else file


def last_own_line(error: BaseException | None) -> tuple[FrameType, int] | None:
    """The user's frame and line that are nearest to where it was raised."""
    frames = traceback.walk_tb(error.__traceback__ if error else None)
    return next((one for one in reversed([*frames]) if not is_library(file_of(one[0]))), None)


def own_lines(frames: Iterable[tuple[FrameType, int]], is_own: Callable[[str], bool]) -> list[Line]:
    """The user's among these frames and lines, from the innermost out to the guard's own call."""
    lines: list[Line] = []
    for frame, line in frames:
        if is_own(file := file_of(frame)):
            lines.append((file, line))
        elif lines and file.startswith(PACKAGE) and not file.startswith(_INTEGRATIONS):
            break
    return list(dict.fromkeys(lines))


@functools.lru_cache(4)
def parsed(source: str) -> ast.Module:
    """Its syntax tree, which is empty for a notebook's magic or a file that is half edited."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def parsed_file(file: str) -> ast.Module:
    """The syntax tree of a file, or of a notebook's cell."""
    return parsed("".join(linecache.getlines(file)))


def block_around(kind: Any, file: str, first: int, last: int) -> Any:
    """The innermost statement of this kind that spans those lines, or None."""
    nodes: Any = ast.walk(parsed_file(file))
    around = [n for n in nodes if isinstance(n, kind) and n.lineno <= first <= last <= n.end_lineno]
    return around[-1] if around else None


class UserCode:
    """Tells the user's files from libraries'. An env's own package counts as the user's."""

    def __init__(self, *envs: object) -> None:
        self._files: set[str] = set()
        self._packages: set[str] = set()
        self.add(*envs)

    def add(self, *envs: object) -> None:
        """Take in the classes of more envs."""
        for kind in {kind for env in envs for one in layers(env) for kind in type(one).__mro__}:
            root = kind.__module__.partition(".")[0]
            file = getattr(sys.modules.get(kind.__module__), "__file__", None)
            if file and root not in sys.stdlib_module_names and kind.__module__ != "gymnasium.core":
                self._files.add(file)
                if root not in ("gymnasium", "pettingzoo", "ray", "nanguard_env"):
                    self._packages.update(getattr(sys.modules.get(root), "__path__", ()))

    def __contains__(self, file: str) -> bool:
        return file in self._files or self.is_editable(file)

    def is_editable(self, file: str) -> bool:
        """Whether it is theirs, and not merely that of a library's wrapper or base class."""
        return not is_library(file) or file.startswith(tuple(p + os.sep for p in self._packages))

    def site_lines(self, frames: Iterable[tuple[FrameType, int]]) -> list[Line]:
        """The innermost of their lines among these frames, and then their own calls of it."""
        lines = own_lines(frames, self.__contains__)
        return lines[:1] + [one for one in lines[1:] if self.is_editable(one[0])]

    def has_class(self, kind: type) -> bool:
        name = str(kind.__module__)
        if name.partition(".")[0] in sys.stdlib_module_names:
            return False
        # In a worker, a class of the training script has the name of the worker's own script.
        file = getattr(sys.modules.get(name), "__file__", None)
        return name == "__main__" or name not in sys.modules or bool(file and file in self)
