"""Replaying format 2, which has checksums of bytecode and of whole files."""

import dis
import linecache
import os
import platform
import types
import zlib
from collections.abc import Iterable
from typing import Any

from ..capture.code import Code
from ..user_code import file_of

_LITERALS = (bool, int, float, str, type(None))
# These depend on what else was compiled along with a function.
_INCIDENTAL = {"PUSH_NULL", "EXTENDED_ARG", "NOP", "CACHE"}


class BytecodeEdits:
    """Stands in for `Edits`. It cannot tell which definition has changed."""

    def __init__(self, then: dict[str, Any], now: Code, python: str) -> None:
        files = {file_of(function) for function in now.functions}
        checksums = sorted(_file_checksum(file) for file in files if os.path.isfile(file))
        self.is_other_class = now.kind.__name__ != then["class"]
        self._is_edited = self.is_other_class or not checksums or checksums != then["files"]
        # Another Python compiles the same source to other code.
        is_comparable = python.split(".")[:2] == list(platform.python_version_tuple()[:2])
        runs_alike = is_comparable and _combined(now.functions) == then["all"]
        building = _combined(now.reached_from("__init__"))
        self._is_built_alike = is_comparable and building == then["building"]
        self.names = [now.kind.__name__] if self._is_edited and not runs_alike else []

    def reach(self, name: str) -> bool:
        return self._is_edited and not (name == "__init__" and self._is_built_alike)


def _combined(functions: Iterable[types.FunctionType]) -> int:
    parts = set()
    for function in functions:
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        literals = [value for value in defaults if type(value) in _LITERALS]
        parts.add(ascii((function.__name__, _code_checksum(function.__code__), literals)))
    return zlib.crc32("".join(sorted(parts)).encode())


def _code_checksum(code: types.CodeType) -> int:
    parts = []
    for step in (one for one in dis.get_instructions(code) if one.opname not in _INCIDENTAL):
        value = step.argval
        if isinstance(value, types.CodeType):
            value = _code_checksum(value)
        elif isinstance(value, frozenset):
            value = sorted(map(ascii, value))
        elif step.opcode in dis.hasjrel or "<locals>" in str(value):
            value = None
        parts.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value))
    return zlib.crc32(ascii(parts).encode())


def _file_checksum(file: str) -> int:
    linecache.checkcache(file)
    return zlib.crc32("".join(linecache.getlines(file)).encode(errors="replace"))
