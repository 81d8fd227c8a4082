"""The listeners that every guard starts with. They warn, and raise."""

from ..errors import NanGuardError, warn
from ..recovery import messages
from ..recovery.event import FaultEvent
from .relay import relay_if_uncaught


class WarnOnce:
    """Warns of the first fault of each kind and field."""

    def __init__(self) -> None:
        self._announced: set[tuple[str, str]] = set()

    def __call__(self, event: FaultEvent) -> None:
        for fault in () if event.decision.is_fatal else event.faults:
            if (fault.kind, fault.field) not in self._announced:
                self._announced.add((fault.kind, fault.field))
                warn(f"{event.message(fault)}\n{messages.COUNTED}")


def raise_if_decided(event: FaultEvent) -> None:
    """Raises our own error, or passes the env's on."""
    if event.decision.is_fatal:
        error = NanGuardError(event.message(event.faults[0]))
        relay_if_uncaught(error)
        raise error from event.error
    if event.error is not None and event.decision.response == "raised":
        raise event.error
