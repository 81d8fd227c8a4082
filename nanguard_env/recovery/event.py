"""What a guard tells its listeners."""

from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

from ..faults import Fault, Inspection
from ..flags import with_flag
from . import messages
from .rules import Decision


class FaultEvent(NamedTuple):
    """What listeners are told: one faulty call of the env, and what the guard has decided."""

    inspections: list[Inspection]  # only those with faults
    decision: Decision
    episode: int
    total_steps: int  # that the guard has seen, this one among them
    lasting: Collection[Hashable]  # the agents or sub-envs whose last call was faulty too
    has_tensor_actions: bool = False  # the env has been sent tensors
    path: str | None = None  # of its incident, if one was written
    pointers: Mapping[Fault, str] = {}  # where to find an incident like each fault
    bugs: Mapping[Fault, Any] = {}  # which are of the layer above this

    @property
    def faults(self) -> list[Fault]:
        return [fault for found in self.inspections for fault in found.faults]

    @property
    def error(self) -> Exception | None:
        """What the env raised, if that is the fault."""
        return self.inspections[0].raw.error

    def origin(self, fault: Fault) -> Any:
        """That of the fault's bug, or None."""
        return self.bugs[fault].origin if fault in self.bugs else None

    def advice(self, fault: Fault) -> str:
        """What comes of one of the faults, and what to do if the env means it."""
        found = next(one for one in self.inspections if fault in one.faults)
        return with_flag(messages.explained(fault, self.decision.explanation, found.check.scales))

    def message(self, fault: Fault, more: str = "") -> str:
        """The warning or error for one of the faults. `more` goes on its explanation."""
        others = dict.fromkeys(one.field for one in self.faults if one.field != fault.field)
        body = f"{messages.symptom(fault, list(others))}\n{self.advice(fault)} {more}".rstrip()
        return messages.with_origin(body, self.origin(fault), self._pointer(fault))

    def origin_message(self, fault: Fault) -> str:
        """The warning for an origin that is found after its bug was told."""
        origin = self.origin(fault)
        remedy = with_flag(messages.remedy(fault, origin.kind))
        body = f"{messages.symptom(fault, [])} {remedy}".rstrip()
        return messages.with_origin(body, origin, self._pointer(fault))

    def _pointer(self, fault: Fault) -> str:
        return self.pointers.get(fault, messages.UNRECORDED)


Listener = Callable[[FaultEvent], None]
