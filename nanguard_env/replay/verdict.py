"""What the attempts at an incident prove, and how to say it."""

import dataclasses
import math
from typing import Literal

from ..capture import circumstances
from ..faults import Fault
from ..incidents import Incident
from ..origin import Origin
from ..readable import Readable
from .attempt import ABSOLUTE, RELATIVE, Attempt
from .comparison import Comparison
from .states import listed, spelled
from .version_1 import NoComparison

Outcome = Literal["reproduced", "fixed", "differed", "impossible"]
_NOT_RECORDED = "something that is not recorded, such as the clock or a file"


@dataclasses.dataclass
class ReplayResult(Readable):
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

    def __str__(self) -> str:
        return f"{self.message}\nOrigin: {self.origin}" if self.origin else self.message


def impossible(reason: str) -> ReplayResult:
    """For an incident that cannot be played at all."""
    return ReplayResult("impossible", f"Cannot be replayed: {reason.rstrip('.')}.")


def deciding(attempts: list[Attempt]) -> Attempt:
    """The one that says most. A fault that came again outweighs any run without it."""

    def weight(one: Attempt) -> tuple[float, ...]:
        kept_until = math.inf if one.strayed is None else one.strayed
        flags = one.reproduced, one.again is not None, one.is_clean
        return *flags, kept_until, not one.doubt, -one.plan.start

    return max(attempts, key=weight)


def verdict(
    incident: Incident, attempts: list[Attempt], comparison: Comparison | NoComparison
) -> ReplayResult:
    """The outcome of all the attempts together."""
    best = deciding(attempts)
    if best.is_clean:
        return _without_fault(incident, best, comparison)
    if not best.reproduced:
        return _differed(incident, best)
    is_avoided = any(one.is_clean and not one.doubt for one in attempts)
    if comparison.changes and is_avoided and best.doubt:
        message = (
            "The changed env has no fault when it is played from the start, but only because it "
            f"does not reach the recorded state. When it is put in that state, {best.again}."
        )
        return ReplayResult("differed", message, best.again, incident.step)
    message = f"Reproduced: {best.again}."
    if comparison.overruled:
        message += f" Replay gave {listed(comparison.overruled)} the recorded value first."
    return ReplayResult("reproduced", message, best.again)


def _without_fault(
    incident: Incident, best: Attempt, comparison: Comparison | NoComparison
) -> ReplayResult:
    if reason := _against_a_fix(incident, best, comparison):
        return ReplayResult("impossible", f"No fault came, but that proves nothing: {reason}.")
    within = ""
    if best.mismatch is not None:
        within = f" to within {RELATIVE:g} of each value plus {ABSOLUTE:g}"
    reached = f"step {incident.step}" if incident.step else "the faulty reset"
    message = f"Fixed: the env matched the recording{within} up to {reached}, and no fault came."
    return ReplayResult("fixed", f"{message} {comparison.account}")


def _against_a_fix(incident: Incident, best: Attempt, comparison: Comparison | NoComparison) -> str:
    if best.drew_untracked:
        return (
            "the env draws from a global generator too rarely for the guard to have followed it. "
            "Draw from self.np_random instead"
        )
    if best.doubt:
        return f"the state that failed may not have been reached, since {best.doubt}"
    if best.missed:
        return f"{spelled(best.missed[0])} could not be given its recorded value"
    if not comparison.may_be_changed:
        return f"replay sees no change to the env itself. The fault may depend on {_NOT_RECORDED}"
    if not incident.step and not best.is_of_recorded_class:
        return "this env is of another class, and there is no healthy step to compare it on"
    return ""


def _differed(incident: Incident, best: Attempt) -> ReplayResult:
    steps = (best.mismatch if best.again else best.strayed, best.other.step if best.other else None)
    mismatch = next((step for step in steps if step is not None), incident.step)
    fault, after = best.again or best.other, "No fault came up."
    if fault is not None:
        lead = "The same fault came up:" if best.again else "The recorded fault did not come, but"
        after = f"{lead} {fault}."
    message = (
        f"Differed from the recording at step {mismatch}. {after} The env has changed, or it "
        f"depends on {_NOT_RECORDED}."
    )
    if best.missed:
        message += f" {spelled(best.missed[0])} could not be given its recorded value."
    message += f" Also, {best.doubt}." if best.doubt else ""
    then, now = incident.versions, circumstances()["versions"]
    if changed := [f"{k} {v}" for k, v in then.items() if now.get(k, v) != v]:
        message += f" It was recorded with other versions: {', '.join(changed)}."
    return ReplayResult("differed", message, fault, mismatch)
