"""The listeners that every guard starts with. They warn, raise, and see to the summary."""

import multiprocessing.util
import os
from collections.abc import Callable
from pathlib import Path

from .. import ledger
from ..errors import NanGuardError
from ..incidents.command import list_command
from ..libraries.sb3 import raise_in_parent
from ..origin import brief
from ..origin.bugs import Bug
from ..recovery import FaultEvent, Inbox, News, Stats, messages, summary
from ..recovery.counts import count, total

MAX_WARNINGS = 10
_latest: dict[int, NanGuardError] = {}  # by process, since a forked one inherits this


class Teller:
    """Tells each bug once, and each origin once, for all the envs of a class in this process."""

    def __init__(self) -> None:
        self.outlet: Callable[[News], object] | None = None  # takes the place of a warning
        self._warnings_left = self._origins_left = MAX_WARNINGS

    def __call__(self, event: FaultEvent) -> None:
        if event.decision.is_fatal:
            return
        untold = [fault for fault, bug in event.bugs.items() if bug.name not in bug.told]
        for fault in untold:
            event.bugs[fault].told.add(event.bugs[fault].name)
        if untold and self._warnings_left:
            self._warnings_left -= 1
            bug = event.bugs[untold[0]]
            is_traced = not bug.allowance.is_spent
            more = f"{messages.COUNTED} {messages.WILL_TRACE if is_traced else ''}"
            self._tell(event.message(untold[0], more), bug, event)
        for fault, bug in event.bugs.items():
            if bug.origin is not None and _topic(bug) not in bug.told and self._origins_left:
                self._origins_left -= 1
                self._tell(event.origin_message(fault), bug, event)

    def _tell(self, text: str, bug: Bug, event: FaultEvent) -> None:
        bug.told.add(_topic(bug))
        send = self.outlet or (Inbox.current or Inbox()).read
        send(News(text, bug.name, _place(bug), _topic(bug), event.path))


class OweSummary:
    """Has the run's summary take in a guard's counts, once there is a fault among them."""

    def __init__(self, counts: Stats) -> None:
        self._counts, self.is_on = counts, True
        self._bugs: set[Bug] = set()

    def take_turn(self) -> bool:
        """Whether a summary is due now. After the first of a bug, the rest wait for the exit."""
        is_due = any(not bug.is_summed_up for bug in self._bugs)
        for bug in self._bugs:
            bug.is_summed_up = True
        return is_due

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_bugs": set()}

    def __call__(self, event: FaultEvent) -> None:
        self._bugs.update(event.bugs.values())
        places = self._counts.setdefault("places", {})
        places.update({bug.name: _place(bug) for bug in event.bugs.values()})
        if event.path is not None:
            self._counts["listing"] = list_command(Path(event.path).parent)
        if self.is_on:
            summary.owe(self._counts)
        if ledger.folder is not None:
            count(counts := total([]), event)
            ledger.enter(
                counts={name: n for name, n in counts.items() if isinstance(n, int)},
                kinds=counts["by_kind"],
                places={bug.name: _place(bug) for bug in event.bugs.values()},
                folders={str(Path(event.path).parent): ""} if event.path else {},
            )


def _topic(bug: Bug) -> object:
    """Bugs that share a line are told as one, and so are those that have none."""
    return bug.origin and (bug.origin.file, bug.origin.line)


def _place(bug: Bug) -> str:
    return brief(bug.origin) if bug.origin else ""


def fatal_message(event: FaultEvent) -> str:
    """That of the first fault whose origin is known, or else of the first."""
    return event.message(max(event.faults, key=lambda fault: event.origin(fault) is not None))


def raise_if_decided(event: FaultEvent) -> None:
    """Raises our own error, or passes the env's on."""
    if event.decision.is_fatal:
        error = NanGuardError(fatal_message(event))
        if multiprocessing.parent_process() is not None:  # only its exit shows if this ends it
            if os.getpid() not in _latest:
                multiprocessing.util.Finalize(None, _tell_parent, exitpriority=0)
            _latest[os.getpid()] = error
        raise error from event.error
    if event.error is not None and event.decision.response == "raised":
        raise event.error


def _tell_parent() -> None:
    raise_in_parent(_latest[os.getpid()])
