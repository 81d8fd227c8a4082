"""A scratch folder that takes the writes meant for the user's files."""

import os
import shutil
from typing import Any

import platformdirs

MAX_COPY_BYTES = 256_000_000  # a larger file would fill the scratch folder
_SINKS = (os.devnull, "/dev/stdout", "/dev/stderr", "/dev/tty")


class TooLarge(Exception):
    """The file is to be changed in place, and cannot be copied first."""


def compiled_kernels() -> str:
    """Warp's cache. Without it, a simulator compiles for minutes."""
    return os.path.realpath(platformdirs.user_cache_dir("warp", "NVIDIA"))


class Mirror:
    """Each path has a twin in the scratch folder. Whatever is no path comes back as it is."""

    def __init__(self, scratch: str) -> None:
        self.scratch = os.path.realpath(scratch)
        self.temporary = os.path.join(self.scratch, "temporary")
        self._twins = os.path.join(self.scratch, "files")
        self._open_folders = self.scratch + os.sep, compiled_kernels() + os.sep
        os.makedirs(self.temporary, exist_ok=True)

    def allows(self, file: Any) -> bool:
        """Whether to write there changes nothing of the user's."""
        if not _is_path(file) or os.fsdecode(file) in _SINKS:
            return True
        return (_real(file) + os.sep).startswith(self._open_folders)

    def to_read(self, file: Any) -> Any:
        """The twin, if it has been written."""
        if not _is_path(file) or not os.path.isdir(self._twins) or self.allows(file):
            return file
        twin = self.twin(file)
        is_written = os.path.isfile(twin) or (os.path.lexists(twin) and not os.path.lexists(file))
        return _like(file, twin) if is_written else file

    def to_replace(self, file: Any) -> Any:
        """The twin, with a folder to be in if the path has one. A device has no twin."""
        if self.allows(file) or (os.path.exists(file) and not os.path.isfile(file)):
            return file
        twin = self.twin(file)
        if os.path.isdir(os.path.dirname(_real(file))):
            os.makedirs(os.path.dirname(twin), exist_ok=True)
        return _like(file, twin)

    def to_change(self, file: Any) -> Any:
        """The twin, which starts as a copy."""
        twin = self.to_replace(file)
        if twin is not file and os.path.isfile(file) and not os.path.exists(twin):
            if os.path.getsize(file) > MAX_COPY_BYTES:
                raise TooLarge(os.fsdecode(file))
            shutil.copyfile(file, twin)
        return twin

    def to_open(self, file: Any, mode: str) -> Any:
        """For a mode like those of `open`. A log that is too large to copy starts empty."""
        if not set(mode) & set("wax+"):
            return self.to_read(file)
        if "w" in mode and "-" not in mode:
            return self.to_replace(file)
        try:
            return self.to_change(file)
        except TooLarge:
            if "a" not in mode or "+" in mode:
                raise
        return self.to_replace(file)

    def to_make_folder(self, file: Any) -> Any:
        """One that is there already fails as it should."""
        return file if _is_path(file) and os.path.lexists(file) else self.to_replace(file)

    def twin(self, file: Any) -> str:
        drive, rest = os.path.splitdrive(_real(file))
        return os.path.join(self._twins, "".join(filter(str.isalnum, drive)), rest.lstrip(os.sep))


def _is_path(file: object) -> bool:
    return isinstance(file, str | bytes | os.PathLike) and bool(os.fspath(file))


def _real(file: Any) -> str:
    return os.path.realpath(os.fsdecode(file))


def _like(file: Any, twin: str) -> Any:
    return os.fsencode(twin) if isinstance(file, bytes) else twin
