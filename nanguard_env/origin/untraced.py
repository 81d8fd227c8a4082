"""The origins that need no trace."""

import traceback

from ..faults import RELABELLED, Fault
from ..user_code import UserCode
from .origin import Origin, unknown
from .source import Site

_NOT_A_NUMBER = {
    "simulator": "The simulator's state diverged inside its compiled step. Look at the actions "
    "and observations that led up to it (nanguard show), the time step, and the model.",
    "empty_mask": "No single operation makes an empty mask. If this state has no legal move, "
    "the env should end the episode on this step.",
    "malformed": "No arithmetic makes a missing or misshapen value. See what the env returns.",
}


def beyond_tracing(fault: Fault) -> Origin | None:
    """For a fault of the env's that no operation on numbers makes."""
    if fault.field == RELABELLED:
        return unknown("It is within compute_reward. The incident has the two goals.", fault.step)
    if fault.kind in _NOT_A_NUMBER and "complex" not in fault.detail:
        return unknown(_NOT_A_NUMBER[fault.kind], fault.step)
    return None


def of_exception(error: BaseException | None, user_code: UserCode, step: int) -> Origin:
    """The user's line that is nearest to where it was raised."""
    frames = list(traceback.walk_tb(error.__traceback__ if error else None))
    if not (lines := user_code.site_lines(reversed(frames))):
        return unknown("The exception did not pass through your code.", step)
    explanation = (
        f"{type(error).__name__} was raised here at {f'step {step}' if step else 'reset'}."
    )
    site = Site("call", *lines[0], "", callers=tuple(lines[1:]))
    return site.origin("exception", explanation, step=step)
