"""The folder of incidents, which many processes may share."""

import contextlib
import dataclasses
import os
import re
import secrets
import tempfile
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from .. import ledger
from ..errors import NanGuardError, warn
from ..faults import Fault
from ..options import Directory
from ..origin import Origin
from . import format, private
from .incident import Incident

MAX_FILES = 1000  # each write lists the folder
SHARED_QUOTA = 3  # how many times one guard's quota all the guards of a run may use up between them
_PARTIAL = ".partial"
_temporary: set[Path] = set()


class Folder:
    """Writes files into a directory, within its quotas."""

    def __init__(self, directory: Directory, max_incidents: int, max_disk_mb: float) -> None:
        self.directory = Path(directory).expanduser().absolute()  # trainers change directory
        self._max_incidents, self._max_bytes = max_incidents, max_disk_mb * 1e6
        self._opened = ledger.began or time.time()  # a run may make guards without end
        self._attempts: Counter[str] = Counter()
        self._warned: set[str] = set()

    def admits(self, fault: Fault, fatal: bool) -> bool:
        """Whether the quotas have room for this fault. If so, it takes its place in them.

        Faults that stop the run have a quota of their own, and earlier runs' files do not count.
        """
        label = _label(fault, fatal)
        if self._attempts[label] >= self._max_incidents:
            return False
        self._attempts[label] += 1
        alike = [name for name, stat in self._files() if stat.st_mtime >= self._opened]
        return sum(f"-{label}-" in name for name in alike) < SHARED_QUOTA * self._max_incidents

    def charge(self, faults: list[Fault], admitted: Fault, fatal: bool) -> None:
        """Let the file of the admitted fault count for the others that it holds."""
        self._attempts.update({_label(one, fatal) for one in faults} - {_label(admitted, fatal)})

    def save(self, incident: Incident) -> str | None:
        """Write an incident under a new name. Returns its path, if it was written."""
        label = _label(incident.fault, incident.response == "raised")
        stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        name = f"{stamp}-{label}-{os.getpid()}-{secrets.token_hex(4)}.npz"
        incident.path = self.directory / name
        return self._put_incident(incident, name)

    def rewrite(self, incident: Incident) -> None:
        """Replace the file of an incident that this has saved, now that it holds more."""
        if incident.path is not None:
            self._put_incident(incident, incident.path.name, replaces=True)

    def add_origin(self, path: str, origin: Origin) -> None:
        """Complete an incident that this has saved."""
        with contextlib.suppress(NanGuardError):  # somebody has moved it
            self.rewrite(dataclasses.replace(format.load(path), origin=origin))

    def keep_private(self, key: str, data: bytes) -> None:
        """Keep the text of one of its incidents, outside it."""
        try:
            private.keep(key, data)
        except OSError as error:
            self._warn_once(
                "text",
                f"The text of an incident, such as the env's arguments, was not kept: {error}. "
                "Its replay may need --env. Training goes on.",
            )

    def put(
        self, name: str, write: Callable[[IO[bytes]], object], replaces: bool = False
    ) -> str | None:
        """Write a file whole or not at all. Trouble with the disk warns, and returns None."""
        path, partial = self.directory / name, self.directory / f"{name}{_PARTIAL}"
        try:
            self._create()
            if path.exists() and not replaces:
                return str(path)
            with open(partial, "xb") as file:
                try:
                    write(file)
                    file.flush()
                    os.fsync(file.fileno())
                    file.close()
                    self._require_room(partial)
                    partial.replace(path)
                    self._require_room(path)  # again, for one that was writing at the same time
                finally:
                    with contextlib.suppress(OSError):
                        file.close()
                    partial.unlink(missing_ok=True)
            return str(path)
        except OSError as error:
            why = f"No incident was written to {self.directory}: {error}. Training goes on."
            self._warn_once("incident", why)
            return None

    def _put_incident(self, incident: Incident, name: str, replaces: bool = False) -> str | None:
        if self.directory in _temporary:
            return self.put(name, lambda file: format.write(incident, file), replaces)
        texts: list[tuple[str, bytes]] = []
        path = self.put(name, lambda f: texts.append(format.write_public(incident, f)), replaces)
        if path and texts:
            self.keep_private(*texts[0])
        return path

    def _create(self) -> None:
        """A folder that is the user's own may hold files that git should see."""
        with contextlib.suppress(FileExistsError):
            self.directory.mkdir(parents=True)
            (self.directory / ".gitignore").write_text("*\n")

    def _warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)

    def _require_room(self, new: Path) -> None:
        """Take a new file away if it does not fit."""
        others = [stat.st_size for name, stat in self._files() if name != new.name]
        if sum(others) + new.stat().st_size > self._max_bytes or len(others) >= MAX_FILES:
            new.unlink()
            raise OSError(
                f"it would pass max_disk_mb={self._max_bytes / 1e6:g} or {MAX_FILES} files, "
                "so move or delete old incidents"
            )

    def _files(self) -> list[tuple[str, os.stat_result]]:
        """The incidents. A partial file is none: a killed run may have left it."""
        found = []
        with contextlib.suppress(OSError):
            for name in os.listdir(self.directory):
                if re.match(r"\d{8}-\d{6}-", name) and not name.endswith(_PARTIAL):
                    with contextlib.suppress(OSError):
                        found.append((name, (self.directory / name).stat()))
        return found


@contextlib.contextmanager
def temporary_folder() -> Iterator[str]:
    """One that only its owner can read, so its incidents are whole and leave nothing behind."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        _temporary.add(Path(directory))
        try:
            yield directory
        finally:
            _temporary.remove(Path(directory))


def read_folder(directory: Directory) -> Iterator[Incident | str]:
    """Each incident in a folder and beneath it; for a file that cannot be read, the reason."""
    if not Path(directory).is_dir():
        raise NanGuardError(f"There is no folder {directory}.")
    for path in sorted(Path(directory).rglob("*.npz")):
        try:
            yield format.load(path)
        except NanGuardError as error:
            yield str(error)


def _label(fault: Fault, fatal: bool) -> str:
    field = re.sub(r"[^A-Za-z0-9_.]", "_", fault.field)
    if field != fault.field or len(field) > 60:  # keep fields apart that would look alike
        field = f"{field[:50]}_{zlib.crc32(ascii(fault.field).encode()):08x}"
    return f"{'fatal_' if fatal else ''}{fault.kind}-{field}"
