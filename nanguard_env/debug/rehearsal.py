"""Playing a recorded log on an env, call by call."""

import contextlib
import re
import warnings
from typing import Any, NamedTuple

from ..adapters.roster import STATE, AgentsJournal
from ..compose import compose, is_a
from ..errors import NanGuardWarning
from ..faults.fault import Fault
from ..faults.options import Options
from ..faults.seat import Turn
from ..incidents import generators
from ..incidents.journal import FAULTY, Journal, Log
from ..spaces.frozen import Unstored, is_whole, thaw
from ..wrappers.check_finite import CHECK_OPTIONS, CheckFinite
from ..wrappers.clamp_action import ClampAction
from ..wrappers.normalize_action import NormalizeAction


class Script:
    """A log, ready to play, and the guard that it was recorded under."""

    def __init__(self, log: Log, options: dict[str, Any], layers: list[str] | None) -> None:
        self.log, self.layers = log, layers
        # Exception names from a file would be imported, and nothing is recovered from anyway.
        self.options = Options.from_keywords({**options, "record_dir": None, "recover_from": ()})
        self.marks: dict[int, list[dict[str, Any]]] = {}
        for at in range(len(log.marks)):
            mark = thaw(log.marks[at])
            self.marks.setdefault(mark["call"], []).append(mark)
        self.last = len(log.actions) - 1
        self.last_reset = len(log.actions) - len(log.digests)
        self.untracked = [name for name in generators.SHARED_NAMES if name not in log.tracked]
        self.is_whole = all(map(is_whole, [*log.actions.forms, *log.marks.forms]))

    def step_of(self, call: int) -> int | None:
        """The step of the last episode that a call is; None if it comes before that episode."""
        return call - self.last_reset if call >= self.last_reset else None


class Rehearsal:
    """An env under a guard that only takes notes."""

    def __init__(self, env: Any, script: Script) -> None:
        self.env, self._script = env, script
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NanGuardWarning)
            self._guard, self._journal = _guard(env, script)
        self.referee = self._guard._referee
        self.referee.rehearsal, self.referee.recorder = True, self
        self.drew_untracked = False
        self.turns: list[Turn] = []
        """The faulty turns of the latest call."""

    def perform(self, call: int, observer: Any = None) -> list[Fault]:
        """Make one call, and return its faults. An `observer` who may look between steps does."""
        self.turns, self.referee.caught = [], None
        reset = None
        entropy: list[int] = []
        for mark in self._script.marks.get(call, ()):
            generators.restore(self.env, mark["generators"])
            reset = reset or mark["reset"]
            entropy = mark["generators"].get(generators.ENTROPY, entropy)
        is_aec = is_a(self.env, "pettingzoo", "AECEnv")
        if reset is not None:
            with generators.seeded_with(entropy) if entropy else contextlib.nullcontext():
                self._guard.reset(seed=reset["seed"], options=_stored_part(reset["options"]))
        else:
            action = thaw(self._script.log.actions[call])
            untracked = self._script.untracked if call > self._script.last_reset else ()
            before = generators.positions(untracked)
            self._guard.step(next(iter(action.values())) if is_aec else action)
            self.drew_untracked |= generators.positions(untracked) != before
        if observer == STATE and not self.turns:
            self._guard.state()
        elif is_aec and observer is not None and not self.turns:
            self._guard.observe(observer)
        return [fault for turn in self.turns for fault in turn.faults]

    def compare(self, step: int) -> "Comparison":
        """How the latest call compares with that step of the recording."""
        recorded, seen = self._script.log.digests[step], self._journal.latest()
        if recorded["ended"] == FAULTY:  # a fix changes such a step, so any value will do
            return Comparison(same=True, stuck=False)
        stuck = self.referee.caught is not None or seen["ended"] == 1 != recorded["ended"]
        return Comparison(seen.tobytes() == recorded.tobytes(), bool(stuck))

    def record(self, turns: list[Turn], response: str, episode: int) -> None:
        self.turns = turns

    def pointer(self, fault: Fault, path: str | None) -> str:
        return ""


class Comparison(NamedTuple):
    same: bool
    stuck: bool
    """The env has ended or raised, where the recording goes on."""


def _guard(env: Any, script: Script) -> tuple[Any, Journal]:
    options = script.options
    if script.layers is None:
        guard = compose(env, options)
        journal = guard._roster.journal = AgentsJournal(env, 1)
        return guard, journal
    for name in reversed(script.layers):
        clamps = name == "ClampAction"
        env = ClampAction(env, **options.pick("action_bounds")) if clamps else NormalizeAction(env)
    check = CheckFinite(env, **options.pick(*CHECK_OPTIONS))
    check._journal = Journal(check._guarded_env(), 1)
    return check, check._journal


def _stored_part(options: Any) -> Any:
    if isinstance(options, dict):
        return {key: value for key, value in options.items() if not isinstance(value, Unstored)}
    return None if isinstance(options, Unstored) else options


def same_fault(recorded: Fault, faults: list[Fault]) -> Fault | None:
    def identity(fault: Fault) -> tuple[Any, ...]:
        # An exception's text can hold an address or a time, which would never be the same.
        error = re.sub(r"\w*\d[\w.]*", "#", fault.detail) if fault.kind == "exception" else None
        return fault.kind, fault.field, fault.index, str(fault.agent), error

    return next((fault for fault in faults if identity(fault) == identity(recorded)), None)
