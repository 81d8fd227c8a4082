"""`replay`: run an incident again, and say truthfully what came of it."""

import dataclasses
import math
from collections.abc import Callable
from os import PathLike
from typing import Literal

from ...checks import Fault
from ...errors import NanGuardError
from ...incidents import Incident, Recording, circumstances, load, replay_data
from ..envs.rebuild import CannotRebuild, lacks, rebuild
from ..envs.sources import EnvSource, source_for
from ..origin.locate import Locator
from ..origin.result import Origin
from ..player import Player, isolated, options_of, same_fault

Outcome = Literal["reproduced", "fixed", "differed", "impossible"]
Progress = Callable[[int, int], None]


@dataclasses.dataclass
class ReplayResult:
    """What came of a replay. docs/debugging.md says what each outcome means."""

    outcome: Outcome
    message: str
    fault: Fault | None = None
    """The recorded fault if it came again; otherwise the first other one, if any."""
    first_mismatch: int | None = None
    """The first step of the episode at which the env differed from the recording."""
    origin: Origin | None = None

    @property
    def reproduced(self) -> bool:
        """Whether every step matched, and the same fault came again."""
        return self.outcome == "reproduced"


def replay(
    path: str | PathLike[str] | Incident, env: object = None, *, locate: bool = True
) -> ReplayResult:
    """Run an incident again. `env` is an env, a factory or a name; by default the file says.

    With `locate`, a fault that comes again is traced to the line that made it.
    """
    incident = path if isinstance(path, Incident) else load(path)
    with isolated():
        return Replay(incident, None if env is None else source_for(env)).run(locate)


class Replay:
    """One incident on one source of envs, by default the file's own. Run it `isolated`."""

    def __init__(
        self, incident: Incident, source: EnvSource | None, progress: Progress | None = None
    ) -> None:
        self._incident, self._progress = incident, progress
        self._recipe, self._recorded = replay_data(incident)
        self._from_file = source is None
        self.source = source or EnvSource(lambda: rebuild(self._recipe))
        self.recording: Recording
        self.first_call = 0  # where the attempt that decided the outcome began
        self.locator: Locator | None = None
        self._lacks = ""

    def run(self, locate: bool) -> ReplayResult:
        """Replay it, and with `locate` trace the fault if it comes again."""
        incident, recipe = self._incident, self._recipe
        if incident.fault.side == "learner":
            return _impossible("the fault was in the learner, and the env had no part in it")
        if isinstance(self._recorded, str):
            return _impossible(self._recorded)
        self.recording = recording = self._recorded
        try:
            options_of(recording), recording.marks_by_call
        except Exception as error:
            raise NanGuardError(f"{incident.path} is damaged ({error}).") from None
        try:
            result = self._best_attempt()
            came_again = result.fault and same_fault(incident.fault, [result.fault])
            if not came_again:
                self._require_the_recorded_env()
        except CannotRebuild as why:
            flag = f"{recipe.get('env_flag')} (in Python, env=make_env)"
            return _impossible(f"{why}. Pass a function that returns the env: {flag}")
        if not (came_again or recording.is_whole):
            return _impossible("a reset option or an action held what a file cannot")
        if came_again and locate:
            self.locator = Locator(self.source, recording, self.first_call, came_again)
            result.origin = self.locator.locate()
        has_defaults = self._from_file or self.source.uses_defaults
        if self._lacks:
            result.message += f" But {self._lacks}."
        elif has_defaults and not result.reproduced and recipe.get("kwargs") is None:
            result.message += (
                " But this env has default arguments, and the file does not have those of the "
                "recorded one. If they differ, pass a function that returns the env."
            )
        return result

    def _require_the_recorded_env(self) -> None:
        """That the fault stayed away proves nothing, if we had to guess at the env."""
        parts = self._recipe, *self._recipe["wrappers"]
        if self._from_file and any(part["kwargs"] is None for part in parts):
            raise CannotRebuild(
                "the file does not have the arguments that the env was built with, and the "
                "default ones do not give the fault"
            )
        if self._lacks and self.source.uses_defaults:  # in a function, the change may be the fix
            raise CannotRebuild(f"{self._lacks}, and does not give the fault")

    def _best_attempt(self) -> ReplayResult:
        """The episode alone is quickest. State that outlives reset needs the ones before it."""
        starts = list(dict.fromkeys([self.recording.last_reset, 0]))
        if not self.source.is_fresh_each_time:
            starts.reverse()
        results = []
        for start in starts:
            results.append((self._attempt(start), start))
            if results[-1][0].reproduced:
                break

        def closeness(attempt: tuple[ReplayResult, int]) -> tuple[float, ...]:
            result, start = attempt
            matched = math.inf if result.first_mismatch is None else result.first_mismatch
            return result.reproduced, matched, -start

        result, self.first_call = max(results, key=closeness)
        return result

    def _attempt(self, start: int) -> ReplayResult:
        recording, recorded = self.recording, self._incident.fault
        mismatch, again, other, drew_untracked = None, None, None, False
        with Player(self.source, recording, recorded.agent) as player:
            if not self._from_file:
                self._lacks = lacks(player.env, self._recipe, self.source.uses_defaults)
            for played in player.play(recording[start:]):
                number, step = played.call[:2]
                if self._progress and number % 100 == 0:
                    self._progress(number - start, len(recording) - start)
                if step is not None:
                    other = other or next(iter(played.faults), None)
                mismatch = step if mismatch is None and not played.matches else mismatch
                drew_untracked |= played.drew_untracked
                if number == len(recording) - 1:
                    again = same_fault(recorded, played.faults)
                elif played.is_stuck:
                    break
        result = self._verdict(again, other, mismatch)
        if result.outcome == "fixed" and drew_untracked:
            return _impossible(
                "the env draws from np.random or random too rarely for the guard to have followed "
                "it, so that no fault came up proves nothing. Draw from self.np_random instead"
            )
        return result

    def _verdict(
        self, again: Fault | None, other: Fault | None, mismatch: int | None
    ) -> ReplayResult:
        last_step = self._incident.step
        if mismatch is None and again is not None:
            return ReplayResult("reproduced", f"Reproduced: {again}.", again)
        lost = "" if self.recording.from_birth else ", or on episodes too old to have been kept"
        if mismatch is None and other is None:
            message = (
                f"Ran to the end with no fault, matching the recording up to step {last_step}. "
                f"The fault is fixed, unless it depends on something that is not recorded{lost}."
            )
            return ReplayResult("fixed", message)
        mismatch = last_step if mismatch is None else mismatch
        fault = again or other
        after = "No fault came up."
        if fault is not None:
            lead = "The same fault came up" if again else "The recorded fault did not come, but"
            after = f"{lead}{':' if again else ''} {fault}."
        message = (
            f"Differed from the recording at step {mismatch}. {after} The env has changed, or it "
            f"depends on something that is not recorded, such as the clock or a file{lost}."
        )
        then, now = self._incident.versions, circumstances()["versions"]
        if changed := [f"{k} {v}" for k, v in then.items() if now.get(k, v) != v]:
            message += f" It was recorded with other versions: {', '.join(changed)}."
        return ReplayResult("differed", message, fault, mismatch)


def _impossible(reason: str) -> ReplayResult:
    return ReplayResult("impossible", f"Cannot be replayed: {reason}.")
