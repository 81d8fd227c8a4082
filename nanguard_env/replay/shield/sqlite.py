"""A database has files beside it, a name that may be a URI, and SQL that opens others."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit
from urllib.request import url2pathname

from .mirror import Mirror, TooLarge
from .state import Shield, current, unshielded

_ALLOW, _IGNORE, _TRANSACTION, _ATTACH = 0, 2, 22, 24
_WRITES = {1, 2, 9, 10, 11, 18, 23, 26}  # the codes of CREATE, DELETE, DROP, INSERT, UPDATE, ALTER


def connecting(connect: Callable[..., Any]) -> Callable[..., Any]:
    """Stands in for `sqlite3.connect`."""

    @functools.wraps(connect)
    def connect_to_a_copy(database: Any, *args: Any, **kwargs: Any) -> Any:
        if not (shield := current()):
            return connect(database, *args, **kwargs)
        too_large = None
        with unshielded():
            try:
                database = _twin(shield.mirror, os.fsdecode(database))
            except TooLarge as large:
                too_large, kwargs["uri"] = str(large), True
                database = f"{Path(too_large).absolute().as_uri()}?mode=ro&immutable=1"
            shield.note_importers()
        connection = connect(database, *args, **kwargs)
        connection.set_authorizer(functools.partial(_authorize, too_large))
        return connection

    return connect_to_a_copy


@contextlib.contextmanager
def rolled_back(connection: Any) -> Iterator[None]:
    """For a connection to the user's own database. Within this, a commit does nothing."""

    def authorize(action: int, *names: Any) -> int:
        return _IGNORE if action == _TRANSACTION else _authorize(None, action, *names)

    had_begun = connection.in_transaction
    connection.execute("savepoint nanguard")
    connection.set_authorizer(authorize)
    try:
        yield
    finally:
        with contextlib.suppress(connection.ProgrammingError):  # to close it has rolled it back
            connection.set_authorizer(lambda *_: _ALLOW)
            if connection.in_transaction:
                connection.execute("rollback to nanguard" if had_begun else "rollback")


def _twin(mirror: Mirror, name: str) -> str:
    path, query = _file_of(name)
    if path is None:
        return name
    if os.path.isfile(path) and mirror.to_read(path) is path:
        for beside in (f"{os.path.realpath(path)}{end}" for end in ("-wal", "-journal")):
            mirror.to_change(beside)
    twin = mirror.to_change(path)
    return twin if query is None else f"{Path(twin).absolute().as_uri()}?{query}"


def _file_of(name: str) -> tuple[str | None, str | None]:
    """The path, unless it is in memory, and the query if it is a URI."""
    path, query = name, None
    if name.startswith("file:"):
        path, query = url2pathname(urlsplit(name).path), urlsplit(name).query
    is_in_memory = path in ("", ":memory:") or parse_qs(query).get("mode") == ["memory"]
    return None if is_in_memory else path, query


def _authorize(too_large: str | None, action: int, name: str | None, *_: object) -> int:
    """SQLite turns a stop into an error of its own, but the shield remembers it."""
    shield: Shield | None = current()
    if shield and action == _ATTACH:
        with unshielded():
            if name is None or not shield.mirror.allows(_file_of(name)[0]):
                shield.stop("open another database from SQL")
    if shield and too_large and action in _WRITES:
        shield.stop(f"change {too_large}, which is too large to copy first")
    return _ALLOW
