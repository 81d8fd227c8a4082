"""The table of functions whose paths are sent to the mirror."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from . import sqlite
from .audit import WRITING
from .mirror import Mirror, TooLarge
from .state import current, unshielded

Call = Callable[..., Any]
Wrap = Callable[[Call], Call]
"""Takes a function, and returns what stands in for it."""


class _Argument(NamedTuple):
    position: int
    keyword: str

    def read(self, args: Any, kwargs: dict[str, Any], default: Any = None) -> Any:
        return args[self.position] if args[self.position :] else kwargs.get(self.keyword, default)


def _path(position: int, keyword: str, choose: Call, mode: _Argument | None = None) -> Wrap:
    """`choose` takes the mirror and the path, and the `mode` if there is one."""

    def wrap(original: Call) -> Call:
        @functools.wraps(original, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            shield, path = current(), _Argument(position, keyword).read(args, kwargs)
            if not shield or any(kwargs[key] is not None for key in kwargs if "dir_fd" in key):
                return original(*args, **kwargs)
            with unshielded():
                try:
                    twin = choose(shield.mirror, path, *([mode.read(args, kwargs)] if mode else []))
                except TooLarge as large:
                    shield.stop(f"change {large}, which is too large to copy first")
                if twin is not path and choose is not Mirror.to_read:
                    shield.note_importers()
            if args[position:]:
                args = (*args[:position], twin, *args[position + 1 :])
            elif keyword in kwargs:
                kwargs[keyword] = twin
            return original(*args, **kwargs)

        return redirected

    return wrap


def _by_mode(mirror: Mirror, file: Any, mode: object) -> Any:
    return mirror.to_open(file, mode if isinstance(mode, str) else "r")


def _by_hdf5_mode(mirror: Mirror, file: Any, mode: object) -> Any:
    return _by_mode(mirror, file, "r+" if mode == "a" else mode)


def _by_flags(mirror: Mirror, file: Any, flags: int) -> Any:
    if not flags & WRITING:
        return mirror.to_read(file)
    replaces = flags & os.O_TRUNC and not flags & os.O_EXCL
    return mirror.to_open(file, "w" if replaces else "a" if flags & os.O_APPEND else "r+")


def _to_fill(mirror: Mirror, folder: Any) -> Any:
    """A folder that compiled code writes files into."""
    return folder if mirror.allows(folder) else mirror.twin(folder)


def _opens(position: int, keyword: str, choose: Call = _by_mode, mode: str = "mode") -> Wrap:
    return _path(position, keyword, choose, _Argument(position + 1, mode))


def _reads(position: int, keyword: str) -> Wrap:
    """Also for deleting and moving: of the user's own files, the audit then stops that."""
    return _path(position, keyword, Mirror.to_read)


def _replaces(position: int, keyword: str) -> Wrap:
    return _path(position, keyword, Mirror.to_replace)


def _makes_folder(mkdir: Call) -> Call:
    """A listing of the user's folder lacks what an earlier env made, so the next picks its name."""
    redirected = _path(0, "path", Mirror.to_make_folder)(mkdir)

    @functools.wraps(mkdir, updated=())
    def make_or_reuse(path: Any, *args: Any, **kwargs: Any) -> None:
        shield = current()
        with unshielded():
            if shield and not os.path.lexists(path) and os.path.isdir(shield.mirror.twin(path)):
                return
        redirected(path, *args, **kwargs)

    return make_or_reuse


def _moves(original: Call) -> Call:
    return _reads(0, "src")(_replaces(1, "dst")(original))


_OPEN, _CHANGES = _opens(0, "file"), _path(0, "path", Mirror.to_change)
_LOOKS = ("access", "chdir", "listdir", "lstat", "scandir", "stat", "remove", "rmdir", "unlink")
_OS: dict[str, Wrap] = {
    **dict.fromkeys(_LOOKS, _reads(0, "path")),
    **dict.fromkeys(("chmod", "truncate", "utime"), _CHANGES),
    **dict.fromkeys(("rename", "replace"), _moves),
    "mkdir": _makes_folder,
    "symlink": _path(1, "dst", Mirror.to_make_folder),
}
_SINK = _replaces(1, "sink")

WRITERS: dict[str, dict[str, Wrap]] = {
    "builtins": {"open": _OPEN},
    "io": {"open": _OPEN},
    "os": _OS | {"open": _opens(0, "path", _by_flags, "flags"), "setxattr": _CHANGES},
    # On Windows these do not go through `os.stat`.
    "os.path": dict.fromkeys(("exists", "isdir", "isfile", "lexists"), _reads(0, "path")),
    # These keep their own references to the functions above.
    "pathlib": {f"_normal_accessor.{name}": wrap for name, wrap in (_OS | {"open": _OPEN}).items()},
    "bz2": {"_builtin_open": _OPEN},
    "tarfile": {"bltn_open": _OPEN},
    "numpy.lib._datasource": {"open": _opens(0, "path")},
    "_winapi": {"CopyFile2": _moves},
    "shutil": {"rmtree": _reads(0, "path")},
    # These open their files from compiled code.
    "sqlite3": {"connect": sqlite.connecting},
    "sqlite3.dbapi2": {"connect": sqlite.connecting},
    "h5py": {"File.__init__": _opens(1, "name", _by_hdf5_mode)},
    "pygame.image": {"save": _replaces(1, "file")},
    "torch.serialization": {"_open_zipfile_writer": _replaces(0, "name_or_buffer")},
    "torch.jit": {
        "save": _replaces(1, "f"),
        "load": _reads(0, "f"),
        "ScriptModule.save": _replaces(1, "f"),
        "RecursiveScriptModule.save": _replaces(1, "f"),
    },
    "pyarrow": {
        "OSFile": _opens(0, "path"),
        "memory_map": _opens(0, "path"),
        "create_memory_map": _replaces(0, "path"),
        "output_stream": _replaces(0, "source"),
    },
    "pyarrow.csv": {"write_csv": _replaces(1, "output_file"), "CSVWriter": _replaces(0, "sink")},
    "pyarrow.dataset": {"write_dataset": _path(1, "base_dir", _to_fill)},
    "pyarrow.feather": {"write_feather": _replaces(1, "dest")},
    "pyarrow.ipc": {f"RecordBatch{kind}Writer.__init__": _SINK for kind in ("File", "Stream")},
    "pyarrow.orc": {"ORCWriter.__init__": _replaces(1, "where")},
    "pyarrow.parquet": {
        "ParquetWriter.__init__": _replaces(1, "where"),
        "read_table": _reads(0, "source"),
    },
}
