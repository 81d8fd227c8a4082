"""The learner's messages and incidents."""

import dataclasses
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..capture import circumstances
from ..errors import NanGuardError, warn
from ..faults import Fault
from ..incidents import Folder, Incident, LearnerResponse
from ..incidents.command import list_command
from ..options import Directory, Options
from ..origin import Origin, brief
from ..readable import printable

Tell = Callable[[str, str | None, bool], None]
"""Takes a message, the path of its incident, and whether it ends the run."""
_HISTORY = 500


class Announcer:
    """Keeps the latest updates, which an incident shows."""

    def __init__(self, name: str, record_dir: Directory | None, tell: Tell | None) -> None:
        quotas = Options.max_incidents, Options.max_disk_mb
        self._folder = None if record_dir is None else Folder(record_dir, *quotas)
        self._name, self._tell = name, tell or _warn_or_raise
        self.history: deque[tuple[int, float, float]] = deque(maxlen=_HISTORY)
        self._untraced: list[Incident] = []  # those of skipped updates
        self.notes: dict[str, Any] = {}  # for the summary

    def announce(
        self,
        fault: Fault,
        advice: str,
        response: LearnerResponse,
        causes: Sequence[str],
        origin: Origin | None = None,
    ) -> None:
        """Write an incident, and warn or raise. The message begins with the causes."""
        symptom = fault.detail
        fault = dataclasses.replace(fault, detail=" ".join([symptom, *causes]).removesuffix("."))
        incident, is_fatal = None, response == "raised"
        if self._folder is not None and self._folder.admits(fault, is_fatal):
            columns = np.array(self.history).reshape(-1, 3).T
            history = dict(zip(("update", "grad_norm", "log_std"), columns, strict=True))
            if np.isnan(history["log_std"]).all():
                del history["log_std"]
            incident = Incident([fault], response, self._name, **circumstances(), history=history)
            incident.origin = origin
            incident = incident if self._folder.save(incident) else None
        if incident and response == "skipped" and origin is None:
            self._untraced.append(incident)
        self._say(worded(causes, origin, symptom, advice), origin, incident, is_fatal)

    def add_origin(self, symptom: str, origin: Origin) -> None:
        """Complete the incidents that began the hunt."""
        for incident in self._untraced:
            incident.origin = origin
            if self._folder is not None:
                self._folder.rewrite(incident)
        latest = next(reversed(self._untraced), None)
        self._say(worded([], origin, symptom, ""), origin, latest, False)

    def _say(
        self, text: str, origin: Origin | None, incident: Incident | None, is_fatal: bool
    ) -> None:
        if origin:
            self.notes["places"] = {f"bad numbers in the learner of {self._name}": brief(origin)}
        if incident and self._folder:
            self.notes["listing"] = list_command(self._folder.directory)
            text += f"\nIncident: {incident.path}\nNext: {incident.command()}"
        self._tell(printable(text), str(incident.path) if incident else None, is_fatal)


def worded(causes: Sequence[str], origin: Origin | None, symptom: str, advice: str) -> str:
    """A message that begins with the cause, if that is known."""
    place = f"Origin: {origin}" if origin else ""
    lines = [" ".join(causes), place, f"In the learner, {symptom}", advice]
    return "\n".join(filter(None, lines))


def _warn_or_raise(message: str, path: str | None, fatal: bool) -> None:
    if fatal:
        raise NanGuardError(message)
    warn(message)
