"""Turns a fault, and the journal behind it, into a file."""

import datetime
import functools
import platform
import sys
from collections.abc import Hashable
from typing import Any

from ..errors import NanGuardWarning, warn
from ..faults import ABSENT, RELABELLED, Fault, Inspection
from ..incidents.folder import Folder
from ..incidents.incident import Incident, Step
from ..incidents.recording import Recording
from ..options import Options
from ..recovery import FaultEvent
from ..spaces import unpack_as
from ..version import __version__
from .conditions import conditions
from .journal import Journal
from .recipe import Recipe

_LIBRARIES = ("numpy", "gymnasium", "mujoco", "pettingzoo", "torch", "stable_baselines3", "ray")


class Recorder:
    """Writes one guard's incidents."""

    def __init__(self, options: Options, recipe: Recipe, journal: Any) -> None:
        self._folder = Folder(str(options.record_dir), options.max_incidents, options.max_disk_mb)
        self._options, self._recipe, self._journal = options, recipe, journal
        self._latest: dict[tuple[str, str], str] = {}
        self._ongoing: dict[Hashable, set[tuple[str, str]]] = {}  # by agent or sub-env
        if isinstance(journal, Journal):
            recipe.recover(journal.env)
            journal.keep_attributes()

    def record(self, event: FaultEvent) -> FaultEvent:
        """Write an incident if the limits allow it. Returns the event, with where to look."""
        path, pointers = self._write(event), {}
        for fault in event.faults:
            lead = "Incident" if path else "An earlier incident like it"
            latest = self._latest.get((fault.kind, fault.field))
            nothing = f"No incident was written for it: see those in {self._folder.directory}"
            pointers[fault] = f"{lead}: {latest}" if latest else nothing
        return event._replace(path=path, pointers=pointers)

    def _write(self, event: FaultEvent) -> str | None:
        is_last = event.decision.response == "raised"
        found = self._new_faults(event)
        chosen = next((pair for pair in found if self._folder.admits(pair[1], is_last)), None)
        if chosen is None:
            return None
        self._folder.charge([fault for _, fault in found], chosen[1], is_last)
        try:
            incident = self._incident(event, *chosen)
            path = self._folder.save(incident)
        except NanGuardWarning:
            raise
        except Exception as error:  # an env can return anything, and the run matters more
            warn(f"No incident was written, because recording it failed: {error!r}")
            return None
        if path and (bug := event.bugs.get(incident.fault)):
            bug.follow(functools.partial(self._folder.add_origin, path))
        for fault in event.faults if path else ():
            self._latest[fault.kind, fault.field] = f"{path}\nNext: {incident.command()}"
        return path

    def _new_faults(self, event: FaultEvent) -> list[tuple[Inspection, Fault]]:
        """A fault that lasts is one event. It is another when it comes to stop the run."""
        new = []
        for one in event.inspections:
            owner = one.raw.owner
            goes_on = owner in event.lasting and event.decision.response != "raised"
            known = self._ongoing.get(owner, set()) if goes_on else set()
            new += [(one, fault) for fault in one.faults if (fault.kind, fault.field) not in known]
            self._ongoing[owner] = known | {(fault.kind, fault.field) for fault in one.faults}
        return new

    def _incident(self, event: FaultEvent, found: Inspection, fault: Fault) -> Incident:
        raw, options = found.raw, self._options.pick()
        action = unpack_as(found.check.acted, raw.action)
        reached_env = action is not None and fault.side != "policy"
        observation, reward = (None if v is ABSENT else v for v in (raw.observation, raw.reward))
        earlier = self._journal.lead_up(raw)[:-1]
        steps = [*earlier[max(len(earlier) - raw.step, 0) :], (action, observation, reward)]
        recording = self._journal.recording(options, self._recipe.layers)
        if fault.field == RELABELLED:
            recording = "no step made it. Call compute_reward with the goals in its observation"
        elif isinstance(recording, Recording):
            recording.conditions = conditions(event.error)
            if event.has_tensor_actions:
                recording.conditions["tensor_actions"] = True
        return Incident(
            [fault, *(other for other in event.faults if other is not fault)],
            event.decision.response,
            self._recipe.name,
            **circumstances(),
            episode=event.episode,
            action=action,
            env_action=found.check.to_env(action) if reached_env else None,
            observation=observation,
            reward=reward,
            terminated=bool(raw.terminated),
            truncated=bool(raw.truncated),
            recent=[Step(at, *step) for at, step in enumerate(steps, raw.step - len(steps) + 1)],
            options=options,
            _recipe=self._recipe.as_dict(),
            _recording=recording,
            total_steps=event.total_steps,
            origin=event.origin(fault),
            advice=event.advice(fault),
        )


def circumstances() -> dict[str, Any]:
    """The `time` and `versions` of an incident made now."""
    loaded = [name for name in _LIBRARIES if name in sys.modules]
    versions = {name: str(getattr(sys.modules[name], "__version__", "?")) for name in loaded}
    versions = {"nanguard_env": __version__, "python": platform.python_version(), **versions}
    return {"time": datetime.datetime.now(datetime.timezone.utc).isoformat(), "versions": versions}
