"""How a new env differs from the recorded one, and which differences somebody meant.

A difference that was meant may be the fix, and stays. Any other is state, or was set by the
training run, and replay puts the recorded value back.
"""

import contextlib
import functools
import os
import platform
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from ...incidents import Incident, Recording, replay_data
from ...incidents.attributes import CUT_SHORT, Attributes, Entry, Path, Snapshot
from ...stack import innermost
from ..envs.rebuild import class_name, has_exact_arguments, rebuild_bare, wrapper_names
from ..envs.scripts import unsteady_names
from ..envs.sources import EnvSource
from ..player import snapshot_room
from ..restore import Values, differ, last_name
from ..values import numbers_in, show
from .states import States, differing, is_finite, is_shared, spelled

_DATA_SIZE = 64  # an array of more elements than this is data, and no setting
_SAMPLES, _SAMPLING_SECONDS = 20, 2


class Comparison:
    """The recorded env as the guard found it, beside a new one from the source."""

    def __init__(self, incident: Incident, states: States, source: EnvSource) -> None:
        self._recipe, recording = replay_data(incident)
        assert isinstance(recording, Recording)
        self._states, self._source, self._room = states, source, snapshot_room(recording)
        with source.looked_at() as env:
            attributes, self._kind = Attributes(env, self._room), type(innermost(env))
            self._fresh, code = attributes.snapshot(), attributes.code.summary()
            self._layers, wrappers = set(attributes.roots), wrapper_names(env)
        is_other_code = self._compare_code(code, str(incident.versions.get("python")))
        paths = [path for path in differing(states.birth, self._fresh) if self._is_in_both(path)]
        self._meant = self._meant_among(paths)
        unmeant = [path for path in paths if path not in self._meant]
        in_both = [path for path in states.birth if path in self._fresh]
        # An attempt leaves these changed for the next.
        left = [p for p in states.changing if is_shared(p) or not source.is_fresh_each_time]
        # The next new env may draw another value, where this one agrees by chance.
        agreeing = [path for path in in_both if path not in paths]
        self.adopted: Values = {p: states.birth.get(p) for p in (*unmeant, *left, *agreeing)}
        """What replay sets before the first call."""
        self.overruled = [
            spelled(path)
            for path in unmeant
            if not (self._is_state(path) or is_shared(path) or path[:-1] in unmeant)
            if path not in self._random
        ]
        """The settings among those, which somebody may have meant after all."""
        self.unsettled = [path for path in paths if self._is_state(path) or path in unmeant]
        """What shows that one of the two envs was not new."""
        guessed = source.uses_recorded_arguments and not has_exact_arguments(self._recipe)
        self.has_other_arguments = guessed and len(agreeing) < len(in_both)
        other_wrappers = {*wrappers} ^ {*map(class_name, self._recipe["wrappers"])}
        self.changes = ["its code"] * is_other_code + [self._told(path) for path in self._meant]
        self.changes += ["its wrappers"] * bool(other_wrappers - {"TimeLimit"})

    def _compare_code(self, now: dict[str, Any], python: str) -> bool:
        """Returns whether it does something else. An edit may also be only to comments."""
        then = self._states.code
        # Another Python compiles the same source to other code.
        is_comparable = python.split(".")[:2] == list(platform.python_version_tuple()[:2])
        building, running = ("building", "all") if is_comparable else ("files", "files")
        self._is_built_otherwise = now[building] != then[building]
        is_remade = then["object"][0] == os.getpid() and then["object"] != now["object"]
        is_same_source = bool(then["files"]) and all(now[k] == then[k] for k in ("files", "class"))
        self._is_edited = is_remade or not is_same_source
        return now[running] != then[running]

    def _meant_among(self, paths: list[Path]) -> list[Path]:
        source = self._source
        self._random = _varying(self._new_snapshot, self._fresh, paths)
        if source.is_one_object and paths and self._as_recorded is not None:
            self._random |= _varying(self._snapshot_as_recorded, self._as_recorded, paths)
        self._is_used = source.is_used or (source.is_one_object and any(map(self._is_state, paths)))
        set_in_runs = self._states.written | unsteady_names()
        shared = [p for p in paths if is_shared(p) and self._is_meant_shared(p, set_in_runs)]
        self._is_built_otherwise |= bool(shared)
        is_set_up = any(is_shared(p) and p not in shared and not self._is_state(p) for p in paths)
        self._was_prepared = self._recipe["was_touched"] or is_set_up
        is_linked = bool(self._recipe.get("links")) and not self._is_edited
        self._may_load_other_data = self._was_prepared or is_linked  # though nobody mended any
        return shared + [p for p in paths if not is_shared(p) and self._is_meant(p)]

    def _is_in_both(self, path: Path) -> bool:
        """Whether both envs have the wrapper or the global that it belongs to."""
        if is_shared(path):
            return path[:1] in self._states.birth and path[:1] in self._fresh
        return path[0] in self._layers and (path[0] == "self" or path[0] in self._recorded_layers)

    @functools.cached_property
    def _recorded_layers(self) -> set[str]:
        return {path[0] for path in self._states.birth}

    def _is_state(self, path: Path) -> bool:
        return path in self._states.changing

    def _is_meant_shared(self, path: Path, set_in_runs: set[str]) -> bool:
        is_set = {last_name(path), last_name(path[:1])} & set_in_runs
        return self._is_edited and not (is_set or self._is_state(path))

    def _is_meant(self, path: Path) -> bool:
        then, now = self._states.birth.get(path), self._fresh.get(path)
        if path[2:] and differ(self._states.birth.get(path[:-1]), self._fresh.get(path[:-1])):
            return self._is_meant(path[:-1])  # it goes with its holder
        if self._is_used and (self._is_state(path) or not self._is_built_otherwise):
            return False
        # An attribute that only the recorded env has was given to it after it was built.
        is_attribute = not path[2:] or self._fresh[path[:-1]].kind == "object"
        if (now is None and is_attribute) or path in self._random:
            return False
        if self._is_built_otherwise:
            return True
        if self._source.given or not self._source.uses_recorded_arguments:
            if has_exact_arguments(self._recipe) and self._as_recorded is not None:
                is_argument = differ(now, self._as_recorded.get(path))
            else:
                is_argument = bool(self._source.given) or not self._was_prepared
            if is_argument:
                return True
        is_data = then is not None and _is_data(then) and not self._is_state(path)
        return is_data and not self._may_load_other_data

    def not_restored(self, at_end: Snapshot) -> list[Path]:
        """What the run had at the fault that a file cannot hold, and a replay of it had not."""
        return [
            path
            for path, entry in self._states.end.items()
            if entry.kind in ("function", "opaque") and differ(entry, at_end.get(path))
            if path != CUT_SHORT and self._is_in_both(path) and not self._states.is_written(path)
            if path in at_end and (path not in self._meant or self._is_state(path))
        ]

    def _new_snapshot(self) -> Snapshot:
        with self._source.looked_at() as env:
            return Attributes(env, self._room).snapshot()

    @functools.cached_property
    def _as_recorded(self) -> Snapshot | None:
        return self._snapshot_as_recorded()

    def _snapshot_as_recorded(self) -> Snapshot | None:
        """The env's class as it is now, built with the recorded arguments."""
        with contextlib.suppress(Exception):
            kind = next(k for k in self._kind.__mro__ if k.__name__ == self._states.code["class"])
            with contextlib.closing(rebuild_bare(self._recipe, kind)) as env:
                return Attributes(env, self._room).snapshot()
        return None

    def _told(self, path: Path) -> str:
        then, now = self._states.birth.get(path), self._fresh.get(path)
        if then and now and np.isscalar(then.value) and then.kind == now.kind == "plain":
            return f"{spelled(path)} (from {show(then.value)} to {show(now.value)})"
        return spelled(path)


def _varying(
    another: Callable[[], Snapshot | None], first: Snapshot, paths: list[Path]
) -> set[Path]:
    """Those that differ between new envs. Two envs can agree by chance, so it builds several."""
    varying, deadline = set[Path](), time.monotonic() + _SAMPLING_SECONDS
    for _ in range(_SAMPLES):
        if len(varying) == len(paths) or (other := another()) is None:
            break
        varying |= {path for path in paths if differ(first.get(path), other.get(path))}
        if time.monotonic() > deadline:
            break
    return varying


def _is_data(entry: Entry) -> bool:
    """Data that a new env loads otherwise has been mended, more likely than set by a script."""
    size = sum(np.size(number) for _, number in numbers_in(entry.value))
    return entry.kind == "large" or size > _DATA_SIZE or not is_finite(entry)
