"""Replaying format 2, which has checksums of bytecode and of whole files."""

import linecache
import os
import platform
import types
import zlib
from collections.abc import Iterable
from typing import Any

from ..capture.code import Code, bytecode_checksum
from ..user_code import file_of

_LITERALS = (bool, int, float, str, type(None))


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
        parts.add(ascii((function.__name__, bytecode_checksum(function.__code__), literals)))
    return zlib.crc32("".join(sorted(parts)).encode())


def _file_checksum(file: str) -> int:
    linecache.checkcache(file)
    return zlib.crc32("".join(linecache.getlines(file)).encode(errors="replace"))
