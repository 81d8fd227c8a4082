"""The snapshots of attributes in a file, and the paths that name those attributes."""

import types
from typing import Any

import numpy as np

from ..capture.attributes import CUT_SHORT, Entry, Path, Snapshot
from ..incidents import PRIVATE
from ..origin.python.numbers import as_floats, numbers_in
from .restore import Values, differ, last_name


class States:
    """The snapshots in a file."""

    def __init__(self, stored: dict[str, Any]) -> None:
        self.code, self.checkpoint_call = dict(stored["code"]), stored["checkpoint_call"]
        self.birth, self.checkpoint, self.last_reset, self.end = (
            {tuple(path): Entry(*entry) for path, *entry in stored[name] or ()}
            for name in ("birth", "checkpoint", "last_reset", "end")
        )
        self.written = set(self.code["written"])
        later = self.since_birth(self.checkpoint), self.since_birth(self.end)
        at_birth = {p: e for p, e in self.birth.items() if p in self.last_reset}
        glanced = set(differing(at_birth, self.last_reset))
        self.changing: set[Path] = glanced.union(*later)
        """What did not stay as the guard found it."""
        later_rows = (*self.checkpoint.items(), *self.last_reset.items(), *self.end.items())
        self.changing_text = [p for p, e in later_rows if e.kind == PRIVATE and e.checksum]
        """The same, for text that the file lacks."""

    def since_birth(self, later: Snapshot) -> Values:
        paths = differing(self.birth, later) if later else []
        return {p: later.get(p) for p in paths if not is_shared(p) or p[:1] in self.birth}

    def globals_at_birth(self) -> dict[str, Any]:
        """Those that are plain, by their labels. An object becomes a namespace."""

        def value_of(path: Path) -> Any:
            entry = self.birth[path]
            if entry.kind == "plain":
                return entry.value
            inner = (p for p, e in self.birth.items() if p[:-1] == path and e.kind in kinds)
            items = {p[-1]: value_of(p) for p in inner}
            return items if entry.kind == "dict" else types.SimpleNamespace(**items)

        kinds = ("plain", "dict", "object")
        return {p[0]: value_of(p) for p, e in self.birth.items() if not p[1:] and e.kind in kinds}

    def is_written(self, path: Path) -> bool:
        """Whether the code of `reset` or `step` assigns to that name."""
        return last_name(path) in self.written


def differing(one: Snapshot, other: Snapshot) -> list[Path]:
    """Where two snapshots differ. What one had no room for, or keeps private, is no difference."""
    private = {path for path, entry in (*one.items(), *other.items()) if entry.kind == PRIVATE}
    paths = [
        path
        for path in {**one, **other}
        if (path in one or CUT_SHORT not in one) and (path in other or CUT_SHORT not in other)
        if not (private and any(path[:n] in private for n in range(1, len(path) + 1)))
    ]
    return [path for path in paths if path != CUT_SHORT and differ(one.get(path), other.get(path))]


def is_shared(path: Path) -> bool:
    """Whether it is in a global, a class attribute or a closure."""
    return "." in path[0]


def spelled(path: Path) -> str:
    """As in `self.walls[2].height`."""
    steps = (f".{s}" if str(s).isidentifier() else f"[{s!r}]" for s in path[1:])
    return path[0].removeprefix("closure.").removeprefix("global.") + "".join(steps)


def listed(names: list[str]) -> str:
    """The first few, for a sentence."""
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")


def is_finite(entry: Entry | None) -> bool:
    """Whether it holds no NaN or infinity."""
    return not entry or all(np.isfinite(as_floats(n)).all() for _, n in numbers_in(entry.value))
