"""Keeps the user's code from changing files that were there before a replay or a check began."""

import builtins
import contextlib
import functools
import importlib
import io
import os
import pathlib
import shutil
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..errors import NanGuardError
from ..incidents import is_library

_MAX_COPY_BYTES = 256_000_000
_WRITING = os.O_WRONLY | os.O_RDWR
_DESTROYING = {"os.remove", "os.rmdir", "os.rename", "os.truncate", "shutil.rmtree", "shutil.move"}
# These open a file from compiled code, where we would not hear of it.
_WRITERS = [("torch.serialization", "_open_zipfile_writer", "w"), ("sqlite3", "connect", "r+")]
_shields: dict[int, "_Shield"] = {}  # by thread
_lock, _open = threading.Lock(), io.open


class _Shield:
    def __init__(self, scratch: str) -> None:
        self.scratch, self.new = Path(scratch), {Path(scratch).resolve()}
        self.copies: dict[Path, Path] = {}

    def protects(self, path: Path) -> bool:
        is_cache = {"__pycache__", ".cache"} & set(path.parts) or path.suffix == ".lock"
        is_new = not self.new.isdisjoint([path, *path.parents])
        return (path.is_file() or path.is_dir()) and not is_cache and not is_new

    def stand_in(self, path: Path, mode: str) -> Path | None:
        """The copy to open in place of this file, if it is or has been opened for writing."""
        is_first = path not in self.copies and set(mode) & set("wa+") and self.protects(path)
        if is_first and path.is_file() and ("w" in mode or path.stat().st_size < _MAX_COPY_BYTES):
            copy = self.scratch / f"{len(self.copies)}-{path.name}"
            self.copies[path] = copy if "w" in mode else Path(shutil.copyfile(path, copy))
        return self.copies.get(path)


@contextlib.contextmanager
def sparing_files() -> Iterator[None]:
    """In this thread, `open` writes to a copy of an old file, and other changes are refused."""
    thread = threading.get_ident()
    if thread in _shields:
        yield
        return
    _listen()
    with contextlib.suppress(ImportError):
        importlib.import_module("sqlite3")  # whose import ends too quietly for `_audit` to notice
    _redirect_writers()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        with _lock:
            _shields[thread] = _Shield(scratch)
            _set_open(_open_a_copy)
        try:
            yield
        finally:
            with _lock:
                del _shields[thread]
                _set_open(_open_a_copy if _shields else _open)


def _set_open(opener: Any) -> None:
    builtins.open = io.open = opener
    if accessor := vars(pathlib).get("_normal_accessor"):  # Python 3.10's keeps its own
        accessor.open = opener


def _open_a_copy(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    return _open(_stand_in(file, mode), mode, *args, **kwargs)


def _stand_in(file: Any, mode: str) -> Any:
    shield = _shields.get(threading.get_ident())
    path = _resolved(file) if shield else None
    copy = shield.stand_in(path, mode) if shield and path else None
    return str(copy) if copy else file


def _redirect_writers() -> None:
    for module, name, mode in _WRITERS:
        space = getattr(sys.modules.get(module), "__dict__", {})
        if name in space and not hasattr(space[name], "spares_files"):
            space[name] = _redirected(space[name], mode)


def _redirected(opener: Callable[..., object], mode: str) -> Callable[..., object]:
    """Outside a replay or a check, it does just what `opener` does."""

    @functools.wraps(opener)
    def open_a_copy(*args: Any, **kwargs: Any) -> object:
        return opener(*[_stand_in(file, mode) for file in args[:1]], *args[1:], **kwargs)

    open_a_copy.spares_files = True  # type: ignore[attr-defined]
    return open_a_copy


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)  # which cannot be taken away again


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _shields or not (shield := _shields.get(threading.get_ident())):
        return
    if event in ("exec", "import"):  # the user's code may have just imported one
        _redirect_writers()
    writes = event == "open" and arguments[2] & _WRITING
    if not (writes or event == "os.mkdir" or event in _DESTROYING):
        return
    if event in ("os.remove", "os.rmdir") and arguments[1] not in (None, -1):
        return  # a name within a folder that `rmtree` has been allowed
    for path in filter(None, map(_resolved, arguments[: 2 if event == "os.rename" else 1])):
        if not path.exists():
            shield.new.add(path)
        elif event != "os.mkdir" and shield.protects(path) and not (writes and path.is_dir()):
            own = [frame for frame in traceback.extract_stack() if not is_library(frame.filename)]
            line = f"`{own[-1].line}` at {own[-1].filename}:{own[-1].lineno}" if own else "The env"
            raise NanGuardError(
                f"{line} would change or delete {path}, which replay and check never do. "
                "Move that out of the code that makes and runs the env."
            )


def _resolved(file: object) -> Path | None:
    is_path = isinstance(file, str | bytes | os.PathLike)
    return Path(os.path.realpath(os.fsdecode(file))) if is_path else None  # type: ignore[arg-type]
