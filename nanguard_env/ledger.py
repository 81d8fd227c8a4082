"""What the processes of a `nanguard run` tell the command. Outside such a run it does nothing.

Each has a page in a temporary folder, which it writes at once, since a worker may be killed.
"""

import contextlib
import json
import os
import threading
import zlib
from collections.abc import Mapping
from typing import Any

_MAX_ROWS = 100  # of a table
Tables = dict[str, dict[str, Any]]

folder: str | None = None
began: float | None = None  # the time at which the run did
_pages: dict[int, "_Page"] = {}  # by process, since a forked one inherits this


def enter(**tables: Mapping[str, Any]) -> None:
    """Add these rows to the run's tables."""
    if folder is not None:
        if os.getpid() not in _pages:
            _pages[os.getpid()] = _Page(folder)
        _pages[os.getpid()].add(tables)


def has_reader() -> bool:
    """Whether the command will sum this process up. A job in the background can outlive it."""
    return folder is not None and os.path.isdir(folder)


def is_first(topic: object) -> bool:
    """Whether no process of the run has asked that of this topic before."""
    if folder is not None:
        try:
            open(os.path.join(folder, f"{zlib.crc32(ascii(topic).encode())}.told"), "x").close()
        except OSError as error:
            return not isinstance(error, FileExistsError)
    return True


def read(directory: str) -> Tables:
    """The sum of all the pages."""
    tables: Tables = {}
    for name in sorted(one for one in os.listdir(directory) if one.endswith(".page")):
        with contextlib.suppress(OSError, ValueError), open(os.path.join(directory, name)) as file:
            _merge(tables, json.load(file))
    return tables


class _Page:
    def __init__(self, directory: str) -> None:
        self._path = os.path.join(directory, f"{os.getpid()}-{os.urandom(4).hex()}.page")
        self._tables: Tables = {}
        self._lock, self._written = threading.Lock(), b""

    def add(self, tables: Mapping[str, Mapping[str, Any]]) -> None:
        # It is overwritten and never emptied, so that a kill cannot leave it blank.
        with self._lock, contextlib.suppress(OSError):
            _merge(self._tables, tables)
            data = json.dumps(self._tables).encode().ljust(len(self._written))
            if data != self._written:
                with open(self._path, "r+b" if self._written else "wb", buffering=0) as file:
                    file.write(data)
                self._written = data


def _merge(tables: Tables, more: Mapping[str, Mapping[str, Any]]) -> None:
    """Numbers add up. A text takes the place of an earlier one, unless it is empty."""
    for name, rows in more.items():
        table = tables.setdefault(name, {})
        for key, value in rows.items():
            if key in table:
                table[key] = value or table[key] if isinstance(value, str) else table[key] + value
            elif len(table) < _MAX_ROWS:
                table[key] = value
