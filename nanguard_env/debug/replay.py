"""`replay`: run an incident again, and say truthfully what came of it."""

import contextlib
import dataclasses
import functools
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from ..errors import NanGuardError
from ..faults.fault import Fault
from ..incidents.format import load
from ..incidents.generators import global_states_kept
from ..incidents.incident import Incident
from ..incidents.journal import Log
from ..incidents.recorder import circumstances
from . import envs
from .locate import Locator
from .origin import Origin
from .rehearsal import Rehearsal, Script, same_fault

Progress = Callable[[int, int], None]


@dataclasses.dataclass
class ReplayResult:
    outcome: str
    """One of "reproduced", "fixed", "differed" and "impossible"."""
    message: str
    fault: Fault | None = None
    """The recorded fault if it came again; otherwise the first other one, if any."""
    first_mismatch: int | None = None
    """The first step of the episode at which the env differed from the recording."""
    origin: Origin | None = None

    @property
    def reproduced(self) -> bool:
        return self.outcome == "reproduced"


def replay(
    path: str | os.PathLike[str] | Incident, env: Any = None, *, locate: bool = True
) -> ReplayResult:
    """Run an incident again. `env` is an env, a factory or a name; by default the file says.

    With `locate`, a fault that comes again is traced to the line that made it.
    """
    incident = path if isinstance(path, Incident) else load(path)
    with undisturbing():
        factory = None if env is None else envs.factory_for(env)
    return Replay(incident, factory).run(locate)


@contextlib.contextmanager
def undisturbing() -> Iterator[None]:
    """Runs an env without moving the caller's generators, or repeating its float warnings."""
    with global_states_kept(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Replay:
    def __init__(
        self, incident: Incident, factory: envs.Factory | None, progress: Progress | None = None
    ) -> None:
        self._incident, self._progress = incident, progress
        self._from_file = factory is None
        self.factory = factory or functools.partial(envs.rebuild, incident._recipe)
        self.script: Script
        self.first_call = 0
        """Where the attempt that decided the outcome began."""
        self.locator: Locator | None = None
        self._lacks: list[str] = []

    def run(self, locate: bool) -> ReplayResult:
        incident, log = self._incident, self._incident._log
        if incident.fault.side == "learner":
            return _impossible("the fault was in the learner, and the env had no part in it")
        if not isinstance(log, Log):
            return _impossible(log)
        hint = (
            f"Pass a function that returns the env: {incident._recipe.get('env_flag')} "
            "(in Python, env=make_env)"
        )
        try:
            self.script = Script(log, incident.options, incident._recipe["layers"])
        except Exception as error:
            raise NanGuardError(f"{incident.path} is damaged ({error}).") from None
        with undisturbing():
            try:
                result = self._best_attempt()
            except envs.CannotRebuild as why:
                return _impossible(f"{why}. {hint}")
            if result.fault is None or same_fault(incident.fault, [result.fault]) is None:
                if self._from_file and envs.is_guessed(incident._recipe):
                    return _impossible(
                        "the file does not have the arguments that the env was built with, and "
                        f"the default ones do not give the fault. {hint}"
                    )
                # In a function of the user's, such a change may be the fix.
                if self._lacks and envs.uses_defaults(self.factory):
                    return _impossible(
                        f"this env lacks {', '.join(self._lacks)} of the recorded one, and does "
                        f"not give the fault. {hint}"
                    )
                if not self.script.is_whole:
                    return _impossible("a reset option or an action held what a file cannot")
            elif locate:
                self.locator = Locator(self.factory, self.script, self.first_call, result.fault)
                result.origin = self.locator.locate()
        result.message += self._caveat(result.reproduced)
        return result

    def _caveat(self, reproduced: bool) -> str:
        if self._lacks:
            return f" But this env lacks {', '.join(self._lacks)} of the recorded one."
        defaults = self._from_file or envs.uses_defaults(self.factory)
        if defaults and not reproduced and self._incident._recipe.get("kwargs") is None:
            return (
                " But this env has default arguments, and the file does not have those of the "
                "recorded one. If they differ, pass a function that returns the env."
            )
        return ""

    def _best_attempt(self) -> ReplayResult:
        """The episode alone is quickest. State that outlives reset needs the ones before it."""
        starts = list(dict.fromkeys([self.script.last_reset, 0]))
        if getattr(self.factory, "pristine", True) is None:  # the caller's env is fresh only once
            starts.reverse()
        results = []
        for start in starts:
            results.append((self._attempt(start), start))
            if results[-1][0].reproduced:
                break

        def closeness(attempt: tuple[ReplayResult, int]) -> tuple[Any, ...]:
            result, start = attempt
            matched = math.inf if result.first_mismatch is None else result.first_mismatch
            return result.reproduced, matched, -start

        result, self.first_call = max(results, key=closeness)
        return result

    def _attempt(self, start: int) -> ReplayResult:
        script, recorded = self.script, self._incident.fault
        env = self.factory()
        try:
            try:
                if not self._from_file:
                    has_defaults = envs.uses_defaults(self.factory)
                    self._lacks = envs.lacks(env, self._incident._recipe, has_defaults)
                rehearsal = Rehearsal(env, script)
            except (ValueError, TypeError, AttributeError, KeyError) as error:
                raise envs.CannotRebuild(
                    f"the recorded guard does not fit the env ({error})"
                ) from None
            mismatch, other, faults = None, None, []
            for call in range(start, script.last + 1):
                if self._progress and call % 100 == 0:
                    self._progress(call - start, script.last + 1 - start)
                faults = rehearsal.perform(call, recorded.agent if call == script.last else None)
                step = script.step_of(call)
                if step is None:
                    continue
                other = other or next(iter(faults), None)
                same, stuck = rehearsal.compare(step)
                mismatch = step if mismatch is None and not same else mismatch
                if stuck and call < script.last:
                    faults = []
                    break
        finally:
            envs.release(env, self.factory)
        result = self._verdict(same_fault(recorded, faults), other, mismatch)
        if result.outcome == "fixed" and rehearsal.drew_untracked:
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
        lost = "" if self.script.log.from_birth else ", or on episodes too old to have been kept"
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
            f"{self._other_versions()}"
        )
        return ReplayResult("differed", message, fault, mismatch)

    def _other_versions(self) -> str:
        now = circumstances()["versions"]
        changed = [f"{k} {v}" for k, v in self._incident.versions.items() if now.get(k, v) != v]
        return f" It was recorded with other versions: {', '.join(changed)}." if changed else ""


def _impossible(reason: str) -> ReplayResult:
    return ReplayResult("impossible", f"Cannot be replayed: {reason}.")
