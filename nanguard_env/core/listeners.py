"""The listeners that every guard starts with. They warn, raise, and see to the summary."""

import multiprocessing.util
import os

from ..errors import NanGuardError, warn
from ..libraries.sb3 import raise_in_parent
from ..recovery import FaultEvent, Stats, messages, summary

MAX_WARNINGS = 10
_latest: dict[int, NanGuardError] = {}  # by process, since a forked one inherits this


class WarnOnce:
    """Warns of a faulty call that has a new kind and field, up to a limit."""

    def __init__(self) -> None:
        self._announced: set[tuple[str, str]] = set()
        self._warnings_left = MAX_WARNINGS

    def __call__(self, event: FaultEvent) -> None:
        faults = () if event.decision.is_fatal or not self._warnings_left else event.faults
        new = [fault for fault in faults if (fault.kind, fault.field) not in self._announced]
        if new:
            self._announced.update((fault.kind, fault.field) for fault in new)
            self._warnings_left -= 1
            warn(f"{event.message(new[0])}\n{messages.COUNTED}")


class OweSummary:
    """Has the run's summary take in a guard's counts, once there is a fault among them."""

    def __init__(self, counts: Stats) -> None:
        self._counts = counts

    def __call__(self, event: FaultEvent) -> None:
        summary.owe(self._counts)


def raise_if_decided(event: FaultEvent) -> None:
    """Raises our own error, or passes the env's on."""
    if event.decision.is_fatal:
        error = NanGuardError(event.message(event.faults[0]))
        if multiprocessing.parent_process() is not None:  # only its exit shows if this ends it
            if os.getpid() not in _latest:
                multiprocessing.util.Finalize(None, _tell_parent, exitpriority=0)
            _latest[os.getpid()] = error
        raise error from event.error
    if event.error is not None and event.decision.response == "raised":
        raise event.error


def _tell_parent() -> None:
    raise_in_parent(_latest[os.getpid()])
