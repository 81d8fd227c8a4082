"""What a guard tells its listeners."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import NamedTuple

from ..faults import Fault, Inspection
from . import messages
from .rules import Decision


class FaultEvent(NamedTuple):
    """What listeners are told: one faulty call of the env, and what the guard has decided."""

    inspections: list[Inspection]  # only those with faults
    decision: Decision
    episode: int
    total_steps: int  # that the guard has seen, this one among them
    lasting: Collection[Hashable]  # the agents or sub-envs whose last call was faulty too
    path: str | None = None  # of its incident, if one was written
    pointers: Mapping[Fault, str] = {}  # where to find an incident like each fault

    @property
    def faults(self) -> list[Fault]:
        return [fault for found in self.inspections for fault in found.faults]

    @property
    def error(self) -> Exception | None:
        """What the env raised, if that is the fault."""
        return self.inspections[0].raw.error

    def message(self, fault: Fault) -> str:
        """The warning or error for one of the faults."""
        pointer = self.pointers.get(fault, messages.UNRECORDED)
        others = dict.fromkeys(one.field for one in self.faults if one.field != fault.field)
        return messages.about(fault, list(others), self.decision.explanation, pointer)


Listener = Callable[[FaultEvent], None]
