"""The definitions that an env consists of, and whether they have been edited."""

import linecache
import os
import sys
import types
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..user_code import UserCode, file_of
from .syntax import Definition, Import, Scope, definitions_in

_MAX_DEFINITIONS = 2000


class _Place(NamedTuple):
    file: str
    scopes: list[Scope]  # innermost first


class Definitions:
    """Classes, functions and assignments, with all that they use in the `own_files`."""

    def __init__(self, own_files: UserCode) -> None:
        self._own_files = own_files
        self._checksums: dict[str, set[int]] = {}  # by a name such as `LEAK` or `Tank.step`
        self._uses: dict[str, set[str]] = {}  # by the last part of such a name
        self._files: dict[str, Scope] = {}
        self._taken: dict[int, Definition] = {}
        self._queue: list[tuple[str, Definition, _Place]] = []

    def add(self, thing: Any) -> bool:
        """Take in a class or a function. Returns whether there is a source for it."""
        is_function = isinstance(thing, types.FunctionType)
        module = getattr(sys.modules.get(thing.__module__), "__dict__", {})
        file = file_of(thing) if is_function else module.get("__file__") or ""
        scope = self._top_level(file)
        scopes = [scope | _notebook(thing.__globals__ if is_function else module)]
        *around, last = thing.__qualname__.replace(".<locals>", "").split(".")
        for name in (*around, last):
            if (found := scope.get(name)) is None:
                break
            if found.is_class or name is last:
                self._take(name, found, _Place(file, scopes))
                break
            scope, scopes = found.inner, [found.inner, *scopes]
        return bool(self._files[file])

    def add_name(self, file: str, name: str) -> None:
        """Take in whatever a file calls by this name."""
        if found := self._top_level(file).get(name):
            self._take(name, found, _Place(file, [self._top_level(file)]))

    def add_checksum(self, name: str, checksum: int) -> None:
        self._checksums.setdefault(name, set()).add(checksum)

    def as_array(self) -> np.ndarray:
        """Rows of two checksums, that of a name and that of its definition."""
        rows = [(_key(name), one) for name, some in self._checksums.items() for one in some]
        return np.array(sorted(rows), np.uint32).reshape(-1, 2)

    def edited_since(self, then: np.ndarray) -> list[str]:
        """What only one side has is no edit: a run may have given the env other objects."""
        recorded = _by_key(then)
        return [
            name
            for name, now in self._checksums.items()
            if (old := recorded.get(_key(name), set())) - now and now - old
        ]

    def new_since(self, then: np.ndarray) -> list[str]:
        """Those that were not there, or were otherwise."""
        recorded = _by_key(then)
        return [n for n, now in self._checksums.items() if now - recorded.get(_key(n), set())]

    def reached_from(self, name: str) -> set[str]:
        """The last part of each name that it may use, however indirectly."""
        reached = {name}
        while new := set().union(*(self._uses.get(one, ()) for one in reached)) - reached:
            reached |= new
        return reached

    def _take(self, name: str, definition: Definition, place: _Place) -> None:
        self._queue.append((name, definition, place))
        while self._queue and len(self._taken) < _MAX_DEFINITIONS:
            name, definition, place = self._queue.pop()
            if id(definition) not in self._taken:
                self._taken[id(definition)] = definition
                self._follow(name, definition, place)

    def _follow(self, name: str, definition: Definition, place: _Place) -> None:
        self.add_checksum(name, definition.checksum)
        uses = self._uses.setdefault(name.rpartition(".")[2], set())
        uses |= definition.reads | definition.attributes
        if definition.is_class:
            uses.update(k for k, member in definition.inner.items() if _runs_when_built(k, member))
            self._queue += (
                (f"{name}.{k}", member, place) for k, member in definition.inner.items()
            )
        for read in definition.reads:
            self._look_up(read, definition.attributes, place, set())

    def _look_up(self, name: str, attributes: frozenset[str], place: _Place, tried: set) -> None:
        if (place.file, name) in tried:  # modules may import from each other
            return
        tried.add((place.file, name))
        for at, scope in enumerate(place.scopes):
            if (found := scope.get(name)) and not found.imports:
                self._queue.append((name, found, _Place(place.file, place.scopes[at:])))
                return
            importing = found or scope.get("*")
            for source in importing.imports if importing else ():
                for file, names in _imported(source, name, attributes, place.file):
                    for imported in names if file in self._own_files else ():
                        there = _Place(file, [self._top_level(file)])
                        self._look_up(imported, attributes, there, tried)
            if found:
                return

    def _top_level(self, file: str) -> Scope:
        if file not in self._files:
            linecache.checkcache(file)
            self._files[file] = definitions_in("".join(linecache.getlines(file)))
        return self._files[file]


def definitions_of(file: str, name: str) -> Definitions:
    """A name of a file, with all that it uses of the user's."""
    definitions = Definitions(UserCode(None))
    definitions.add_name(os.path.abspath(file) if os.path.isfile(file) else file, name)
    return definitions


def _runs_when_built(name: str, member: Definition) -> bool:
    return name in ("__init__", "__post_init__") or not member.is_function


def _imported(
    source: Import, name: str, attributes: frozenset[str], importer: str
) -> list[tuple[str, frozenset[str]]]:
    """The files that an imported name may lead to, each with the names to look for there."""
    if source.name is None:
        found = [(source.module, attributes)]
    else:
        name = name if source.name == "*" else source.name
        found = [(source.module, frozenset([name])), (f"{source.module}.{name}", attributes)]
    files = ((_file_of(module, source.level, importer), names) for module, names in found)
    return [(file, names) for file, names in files if file]


def _file_of(module: str, level: int, importer: str) -> str | None:
    if not level:
        return getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    path = Path(os.path.abspath(importer)).parents[level - 1].joinpath(*module.split("."))
    return next((str(p) for p in (f"{path}.py", path / "__init__.py") if os.path.isfile(p)), None)


def _notebook(space: dict[str, Any]) -> Scope:
    """In IPython, each name as the latest cell has defined it."""
    cells = space.get("_ih", ())
    return {name: found for cell in cells for name, found in definitions_in(cell).items()}


def _key(name: str) -> int:
    return zlib.crc32(name.encode())


def _by_key(rows: np.ndarray) -> dict[int, set[int]]:
    checksums: dict[int, set[int]] = {}
    for key, checksum in rows.tolist():
        checksums.setdefault(key, set()).add(checksum)
    return checksums
