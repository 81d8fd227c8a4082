"""The learner's messages and incidents."""

import math
from collections import deque
from collections.abc import Callable

import numpy as np

from ..capture import circumstances
from ..errors import NanGuardError, warn
from ..faults import Fault
from ..incidents import Folder, Incident, LearnerResponse
from ..options import Directory, Options
from ..origin import Origin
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

    def announce(
        self,
        fault: Fault,
        advice: str,
        response: LearnerResponse,
        log_std: float,
        origin: Origin | None = None,
    ) -> None:
        """Write an incident, and warn or raise."""
        incident, is_fatal = None, response == "raised"
        if self._folder is not None and self._folder.admits(fault, is_fatal):
            rows = list(self.history)
            if response == "warned":  # before the update, so that has no gradient yet
                rows.append((fault.step + 1, math.nan, log_std))
            history = dict(zip(("update", "grad_norm", "log_std"), np.array(rows).T, strict=True))
            if np.isnan(history["log_std"]).all():
                del history["log_std"]
            incident = Incident([fault], response, self._name, **circumstances(), history=history)
            incident.origin = origin
            incident = incident if self._folder.save(incident) else None
        if incident and response == "skipped" and origin is None:
            self._untraced.append(incident)
        self._say(f"{fault.detail}. {advice}".rstrip(), origin, incident, is_fatal)

    def add_origin(self, detail: str, origin: Origin) -> None:
        """Complete the incidents that began the hunt."""
        for incident in self._untraced:
            incident.origin = origin
            if self._folder is not None:
                self._folder.rewrite(incident)
        self._say(f"{detail}.", origin, next(reversed(self._untraced), None), False)

    def _say(
        self, text: str, origin: Origin | None, incident: Incident | None, is_fatal: bool
    ) -> None:
        lines = [f"In the learner, {text}"]
        if origin:
            lines.append(f"Origin: {origin}")
        if incident:
            lines += [f"Incident: {incident.path}", f"Next: {incident.command()}"]
        self._tell(printable("\n".join(lines)), str(incident.path) if incident else None, is_fatal)


def _warn_or_raise(message: str, path: str | None, fatal: bool) -> None:
    if fatal:
        raise NanGuardError(message)
    warn(message)
