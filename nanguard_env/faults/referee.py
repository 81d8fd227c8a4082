"""The rules of recovery. Every kind of guard asks a Referee what to do about a fault."""

from collections.abc import Callable
from typing import Any, Protocol

from ..errors import NanGuardError, printable, warn
from ..spaces.frozen import Frozen
from . import advice, relay
from .fault import Fault, exception_fault
from .options import Options
from .seat import ABSENT, Seat, Turn, examine
from .tally import Budget, Tally

MAX_BRIDGED = 2
RESET_ATTEMPTS = 8
ENDLESS_STEPS = 50_000


class Recorder(Protocol):
    def record(self, turns: list[Turn], response: str, episode: int) -> str | None:
        """Write an incident, if the limits allow it, and return its path."""

    def pointer(self, fault: Fault, path: str | None) -> str:
        """A sentence on where to find the incident, or one like it, and what to do with it."""


class Referee:
    def __init__(self, options: Options, sub_envs: int | None = None) -> None:
        self.options = options
        self.composed_with: Options | None = None
        """The options of the whole guard, of which a CheckFinite has only its own."""
        self.tally = Tally()
        self.step = 0
        self.endless_at = ENDLESS_STEPS
        self.worst_reward = self.worst_return = 0.0
        self.recorder: Recorder | None = None
        self.listener: Callable[[list[Fault], str | None, str | None], None] | None = None
        """Hears of each faulty step: its faults, its file, and any fatal message."""
        self.rehearsal = False
        """While this is set, faults are only noted: nothing raises, warns or is tried again."""
        self.noted: list[Fault] = []
        self.caught: Exception | None = None
        self._is_batch = sub_envs is not None
        share = options.fault_budget
        self._budget = None if share is None else Budget(share, sub_envs or 1)
        self._announced: set[tuple[str, str]] = set()
        self._resets_left = 0

    def stats(self) -> dict[str, Any]:
        stats = self.tally.as_dict()
        stats["steps"] += self.step
        stats["episodes"] += self.step > 0
        return stats

    def start(self, attempt: Callable[[Any], list[Turn]], seed: Any) -> list[Turn]:
        """Begin an episode. `attempt(seed)` resets the env, and is repeated until that is clean."""
        if self.step:
            self.tally.totals["steps"] += self.step
            self.tally.totals["episodes"] += 1
            self.step = 0
        self._resets_left = RESET_ATTEMPTS
        notes: dict[Any, Any] = {}
        while True:
            self._resets_left -= 1
            turns = attempt(seed)
            faulty = [turn for turn in turns if turn.faults]
            if faulty:
                self.settle(faulty)
                notes = {turn.seat.agent: turn.info["nanguard"] for turn in faulty} | notes
            if not faulty or self.rehearsal:
                break
            seed = None  # the same seed would give the same fault
        self._resets_left = 0
        for turn in turns:
            if turn.seat.agent in notes:
                turn.info = {**turn.info, "nanguard": notes[turn.seat.agent]}
        return turns

    def vet(self, seat: Seat, action: Any, step: int) -> tuple[Any, Frozen, Turn | None]:
        """The action after `fill`, a frozen copy, and a turn to settle if it is bad."""
        action, frozen, faults = examine(seat.actions, action)
        if not faults:
            return action, frozen, None
        turn = Turn(seat, step, action=frozen)
        turn.add(faults)
        return action, frozen, turn

    def examine(self, turn: Turn, alarms: list[Fault] | None = None) -> Turn:
        """Find the turn's faults. If it has none, it counts as the seat's last good one."""
        if alarms:
            turn.add(alarms)
        turn.examine()
        if not turn.faults:
            seat = turn.seat
            if turn.observation is not ABSENT:
                seat.last_good, seat.streak = turn.seen, 0
            if turn.pay is not None:
                self.earn(seat, turn.pay)
        return turn

    def earn(self, seat: Seat, reward: float) -> None:
        seat.running_return = running = seat.running_return + reward
        if reward < 0:
            if reward < self.worst_reward:
                self.worst_reward = reward
            if running < self.worst_return:
                self.worst_return = running

    def crashed(self, seat: Seat, action: Frozen, error: Exception, step: int) -> Turn:
        """The turn of a seat whose env raised."""
        self.caught = error
        turn = Turn(seat, step, observation=None, reward=None if step else ABSENT, action=action)
        turn.add([exception_fault(error)])
        return turn

    def warn_of_endless_episode(self) -> None:
        self.endless_at = -1
        if not self.rehearsal:
            warn(advice.endless_episode(ENDLESS_STEPS))

    def settle(self, turns: list[Turn]) -> bool:
        """Count, record and announce the faults of one step, then repair its turns or raise.

        Returns whether the episode is cut.
        """
        faults = self.noted = [fault for turn in turns for fault in turn.faults]
        first = faults[0]
        response, reason = self._decide(turns, first)
        stats = self.stats()
        episode = stats["episodes"] + (first.step == 0)
        path = self.recorder.record(turns, response, episode) if self.recorder else None
        self.tally.count(faults, response, path is not None)
        fatal = self._message(first, reason, path) if reason else None
        if self.listener:
            self.listener(faults, path, fatal)
        if not self.rehearsal:
            self._announce(faults, response, path, fatal)

        options = self.options
        reward = self.worst_reward if options.fault_reward == "auto" else options.fault_reward
        for turn in turns:
            turn.repair(reward)
            fault = turn.faults[0]
            note = {"kind": fault.kind, "field": fault.field, "response": response}
            turn.info = {
                **(turn.info or {}),
                "nanguard": note | ({"incident": path} if path else {}),
            }
        return response == "cut"

    def _decide(self, turns: list[Turn], first: Fault) -> tuple[str, str | None]:
        """The response; and, if that is to raise our own error, the reason."""
        options = self.options
        if first.side == "policy":
            malformed = first.kind == "malformed"
            return "raised", advice.MALFORMED_ACTION if malformed else advice.BAD_ACTION
        if first.kind == "exception":
            if self.caught is None or not self._recovers(self.caught):
                return "raised", None
        elif options.on_fault == "raise":
            return "raised", advice.ASKED_TO_RAISE
        if first.step == 0 and not self._is_batch:
            failed = advice.resets_failed(RESET_ATTEMPTS)
            return ("retried", None) if self._resets_left > 0 else ("raised", failed)

        cut = False
        for turn in turns:
            turn.seat.streak += 1
            hopeless = turn.seat.streak > MAX_BRIDGED or not turn.can_be_bridged()
            cut |= hopeless and not turn.ended
        if cut and self._is_batch:
            return "raised", advice.BATCH_CANNOT_CUT
        if self._budget and options.fault_budget is not None:
            stats = self.stats()
            if cut:
                overspent = self._budget.spend_episode(stats["episodes"])
            else:
                overspent = self._budget.spend_step(stats["steps"])
            if overspent:
                penalty = self.worst_return or -1.0  # 0 would be no penalty
                return "raised", advice.over_budget(overspent, options.fault_budget, penalty)
        return "cut" if cut else "bridged", None

    def _announce(
        self, faults: list[Fault], response: str, path: str | None, fatal: str | None
    ) -> None:
        error, self.caught = self.caught, None
        if fatal:
            relay.tell_parent(fatal)
            raise NanGuardError(fatal) from error
        for fault in faults:
            if (fault.kind, fault.field) not in self._announced:
                self._announced.add((fault.kind, fault.field))
                uncut = self._is_batch and response == "raised"
                consequence = advice.BATCH_CANNOT_CUT if uncut else advice.RESPONSES[response]
                message = self._message(fault, consequence, path)
                warn(f"{message}\n{advice.COUNTED}")
        if error is not None and response == "raised":
            raise error

    def _recovers(self, error: Exception) -> bool:
        return not self._is_batch and self.options.recovers_from(error)

    def _message(self, fault: Fault, consequence: str, path: str | None) -> str:
        what = str(fault)
        if fault.kind == "empty_mask":
            consequence += " If the env means it, pass check_masks=False."
        elif fault.kind == "exception" and advice.OLD_API_ERROR.search(fault.detail):
            consequence = advice.OLD_API
        unrecorded = "Nothing was recorded: pass record_dir= to get an incident to replay."
        pointer = self.recorder.pointer(fault, path) if self.recorder else unrecorded
        return printable(f"{what[0].upper()}{what[1:]}. {consequence}\n{pointer}")
