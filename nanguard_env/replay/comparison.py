"""How a new env differs from the recorded one, and which differences somebody meant.

A difference that was meant may be the fix, and stays. Any other is state, or was set by the
training run, and replay puts the recorded value back.
"""

import contextlib
import functools
import time
from collections.abc import Callable

import numpy as np

from ..capture.attributes import CUT_SHORT, Attributes, Entry, Path, Snapshot, count_bad
from ..incidents import PRIVATE, Incident, Recording, replay_data
from ..origin.python.numbers import as_floats, numbers_in, show
from ..stack import innermost
from .edits import Edits
from .player import snapshot_room
from .rebuild.recipes import class_name, has_exact_arguments, rebuild_bare, wrapper_names
from .rebuild.scripts import unsteady_names
from .rebuild.sources import EnvSource
from .restore import Values, differ, is_held, last_name
from .states import States, differing, is_shared, listed, spelled
from .version_2 import BytecodeEdits

_SAMPLES, _SAMPLING_SECONDS = 20, 2
_SMALLEST_DATA = 4


class Comparison:
    """The recorded env as the guard found it, beside a new one from the source."""

    def __init__(self, incident: Incident, states: States, source: EnvSource) -> None:
        self._recipe, recording = replay_data(incident)
        assert isinstance(recording, Recording)
        self._states, self._source, self._room = states, source, snapshot_room(recording)
        with source.looked_at() as env:
            attributes, self._kind = Attributes(env, self._room), type(innermost(env))
            self._fresh = attributes.snapshot()
            self._layers, wrappers = set(attributes.roots), wrapper_names(env)
        self._edits = (
            Edits(states.code, attributes.code)
            if "definitions" in states.code
            else BytecodeEdits(states.code, attributes.code, str(incident.versions.get("python")))
        )
        self._used_to_build = attributes.code.definitions().reached_from("__init__")
        del env, attributes  # before another env is built
        paths = [path for path in differing(states.birth, self._fresh) if self._is_in_both(path)]
        self._unsure: set[Path] = set()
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
            if not (self._is_state(path) or path[:-1] in unmeant or path in self._random)
            if not is_shared(path) or not self._is_set_in_runs(path)
        ]
        """The settings among those, which somebody may have meant after all."""
        self.unsettled = [path for path in paths if self._is_state(path) or path in unmeant]
        """What shows that one of the two envs was not new."""
        guessed = source.uses_recorded_arguments and not has_exact_arguments(self._recipe)
        self.has_other_arguments = guessed and len(agreeing) < len(in_both)
        of_code = self._changes_of_code(wrappers)
        self.changes = of_code + [self._told(path) for path in self._meant]
        """What somebody has changed. Without that, nothing has been fixed."""
        recorded = {path: states.birth.get(path) for path in self._meant}
        is_unsure = not of_code and self._unsure >= set(recorded)
        self.to_try: Values = recorded if is_unsure and all(map(is_held, recorded.values())) else {}
        """If there are any, the changes count only if these values bring the fault back."""

    @property
    def may_be_changed(self) -> bool:
        return bool(self.changes)

    @property
    def account(self) -> str:
        """What to say of a fix."""
        return f"What has changed is {listed(self.changes)}."

    def _changes_of_code(self, wrappers: list[str]) -> list[str]:
        changes = []
        if self._edits.is_other_class and not self._source.is_recorded_factory:
            changes.append("its class")
        elif self._edits.names:
            changes.append("its code")
        other_wrappers = {*wrappers} ^ {*map(class_name, self._recipe["wrappers"])}
        if other_wrappers - {"TimeLimit"} and not self._source.is_recorded_factory:
            changes.append("its wrappers")
        return changes

    def _meant_among(self, paths: list[Path]) -> list[Path]:
        source = self._source
        self._random = _varying(self._new_snapshot, self._fresh, paths)
        if source.is_one_object and paths and self._as_recorded is not None:
            self._random |= _varying(self._snapshot_as_recorded, self._as_recorded, paths)
        self._is_used = source.is_used or (source.is_one_object and any(map(self._is_state, paths)))
        settings = [p for p in paths if is_shared(p) and not self._is_state(p)]
        edited = [p for p in settings if self._is_edited(p) and not self._is_set_in_runs(p)]
        self._is_built_otherwise = self._edits.reach("__init__") or bool(edited)
        self._was_prepared = self._recipe["was_touched"]
        loaded = [path for path in settings if not self._is_set_in_runs(path)]
        shared = [path for path in loaded if path in edited or self._is_mended(path)]
        others = {last_name(path[:1]) for path in settings if path not in shared}
        self._was_prepared |= not others.isdisjoint(self._used_to_build)  # they may choose the data
        return shared + [path for path in paths if not is_shared(path) and self._is_meant(path)]

    def _is_edited(self, shared: Path) -> bool:
        is_of_class = shared[0].startswith("type(self).") and self._edits.is_other_class
        return is_of_class or self._edits.reach(last_name(shared[:1]))

    def _is_set_in_runs(self, shared: Path) -> bool:
        return not self._set_in_runs.isdisjoint([last_name(shared), last_name(shared[:1])])

    @functools.cached_property
    def _set_in_runs(self) -> set[str]:
        return self._states.written | unsteady_names()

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

    def _is_meant(self, path: Path) -> bool:
        now, source = self._fresh.get(path), self._source
        if path[2:] and differ(self._states.birth.get(path[:-1]), self._fresh.get(path[:-1])):
            self._unsure.add(path)
            return self._is_meant(path[:-1])  # it goes with its holder
        if self._is_used and (self._is_state(path) or not self._is_built_otherwise):
            return False
        # An attribute that only the recorded env has was given to it after it was built.
        is_attribute = not path[2:] or self._fresh[path[:-1]].kind == "object"
        if (now is None and is_attribute) or path in self._random:
            return False
        if self._is_built_otherwise:
            return True
        if source.given or not (source.uses_recorded_arguments or source.is_recorded_factory):
            if has_exact_arguments(self._recipe) and self._as_recorded is not None:
                if differ(now, self._as_recorded.get(path)):
                    return True
            elif source.given or not self._was_prepared:
                self._unsure.add(path)  # it may come of an argument, or of anything else
                return True
        return self._is_mended(path)

    def _is_mended(self, path: Path) -> bool:
        """Whether it is the same data, less some bad values. A few numbers are a setting."""
        then, now = self._states.birth.get(path), self._fresh.get(path)
        # The script may have changed the data after it had loaded it.
        is_linked = self._recipe.get("links") and self._source.uses_recorded_arguments
        may_be_other = self._was_prepared or (is_linked and not self._edits.names)
        if not (then and now) or self._is_state(path) or path in self._random or may_be_other:
            return False
        self._unsure.add(path)
        if not (is_held(then) and is_held(now)):
            return _bad_values(now) < _bad_values(then)
        return _is_same_but_for_bad_values(_numbers(then), _numbers(now))

    def not_restored(self, at_end: Snapshot) -> list[Path]:
        """What the run had at the fault that the file does not hold, and a replay may not have."""
        states = self._states
        text = [path for path in states.changing_text if not states.is_written(path)]
        if self._recipe["was_touched"]:
            text += [path for path, entry in states.birth.items() if entry.kind == PRIVATE]
        return text + [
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
        if not self._source.is_fresh_each_time:  # the caller's env is open, and may hold a lock
            return None
        with contextlib.suppress(Exception):
            kind = next(k for k in self._kind.__mro__ if k.__name__ == self._states.code["class"])
            with EnvSource(functools.partial(rebuild_bare, self._recipe, kind)).looked_at() as env:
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


def _bad_values(entry: Entry) -> int:
    return int(entry.value or 0) if entry.kind == "large" else count_bad(entry.value)


def _numbers(entry: Entry) -> np.ndarray:
    return np.concatenate([[], *(as_floats(n).ravel() for _, n in numbers_in(entry.value))])


def _is_same_but_for_bad_values(old: np.ndarray, new: np.ndarray) -> bool:
    """Those are replaced or dropped. A finite one, such as a price of 0, may have been bad."""
    if old.size < _SMALLEST_DATA:
        return False
    if new.size != old.size:
        has_fewer = count_bad(new) < count_bad(old)
        return has_fewer and np.isin(new, old).mean() > 0.9
    other = (old != new) & ~(np.isnan(old) & np.isnan(new))
    return bool(other.any() and np.isfinite(new[other]).all() and other.mean() < 0.5)
