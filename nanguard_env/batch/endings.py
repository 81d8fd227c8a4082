"""Ending the episodes of single rows, in whichever way the batch allows."""

import contextlib
import dataclasses

from gymnasium import Space

from ..faults import Inspection
from ..spaces import unpack_as
from ..values import pack
from .restarts import Restarts
from .result import BatchResult, Changes, Mode
from .rows import row_of, with_rewards

_TIME_OUT_STEPS = 2  # envs compare their step count with its limit by ==, >= or >


@dataclasses.dataclass
class Ending:
    """The restart of one row, which is decided and still to come."""

    cause: Inspection
    note: dict[str, str] | None
    waited: int = 0


class Endings:
    """The rows that were cut or had a bad reset, until each has begun a new episode."""

    def __init__(self, restarts: Restarts, size: int) -> None:
        self.restarts, self._size = restarts, size
        self.is_holding = False  # a row must wait for the ending of all the others
        self.waiting: dict[int, Ending] = {}
        self.bad_resets: dict[int, int] = {}  # how many in a row

    def forget(self, rows: list[int]) -> None:
        """The caller has reset these rows."""
        for row in rows:
            self.waiting.pop(row, None)
            self.bad_resets.pop(row, None)

    def review(self, has_ended: bool) -> None:
        """See whether a row can be restarted alone in this call."""
        ask = self.restarts.end_together
        self.is_holding = bool(ask and self._size > 1 and ask(has_ended))

    def timing_out(self) -> contextlib.AbstractContextManager[None]:
        """The context for a call of the env."""
        rows, around = list(self.waiting), self.restarts.while_timing_out
        return around(rows) if around and rows else contextlib.nullcontext()

    def take_due(self, result: BatchResult, mode: Mode) -> list[int]:
        """The rows that were cut a step ago, and that the batch has stepped, not reset."""
        if mode != "NextStep" or result.rewards is None or not self.restarts.now:
            return []
        due, self.waiting = list(self.waiting), {}
        result.rewards = with_rewards(result.rewards, dict.fromkeys(due, 0))
        result.set_flags(due, False, False)
        return due

    def stranded(self) -> Inspection | None:
        """Give up on time-outs if the env has ignored one. Returns its fault, if no way is left."""
        overdue = [one for one in self.waiting.values() if one.waited >= _TIME_OUT_STEPS]
        if not overdue:
            return None
        self.restarts = self.restarts._replace(time_out=None)
        if self.restarts.is_possible:
            return None
        self.waiting.clear()
        return overdue[0].cause

    def end(self, result: BatchResult, changes: Changes, mode: Mode, space: Space) -> list[int]:
        """End the episodes of the waiting rows. Returns those that must be reset at once."""
        ways, waiting = self.restarts, self.waiting
        if self.is_holding and len(waiting) < self._size:
            return []
        retried = [row for row, one in waiting.items() if ways.now and one.cause.raw.step == 0]
        rows = sorted(waiting.keys() - retried)
        if ways.time_out:
            if new := [row for row in rows if not waiting[row].waited]:
                ways.time_out(new)
            for row in rows:
                waiting[row].waited += 1
            return retried
        changes.cut = rows = sorted({*rows} - {*result.fresh})  # an episode takes a step to end
        result.set_flags(rows, False, True)
        if mode == "SameStep":
            for row in rows:  # a copy, since the reset may write to the same buffer
                result.finals[row] = unpack_as(space, pack(row_of(space, result.observations, row)))
            result.fresh = result.fresh + rows
            return retried + rows
        if mode == "NextStep" and ways.at_next_step:
            ways.at_next_step(rows)
        if mode == "Disabled" or ways.at_next_step:
            for row in rows:
                del waiting[row]
        return retried
