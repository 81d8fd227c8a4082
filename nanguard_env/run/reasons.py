"""Why an env runs unguarded, and what only `guard` can cure."""

import contextlib
import functools
from collections.abc import Iterator

from .. import ledger
from ..core.guard import Guard
from ..errors import NanGuardError, NanGuardWarning, warn
from ..faults import Fault, Inspection
from ..recovery import messages
from ..spaces import boxes
from ..spaces.bounds import is_huge, is_unbounded
from ..stack import is_batch, is_simulator, outermost

OLD_GYM = "It is written for the old package gym. Wrap it in ng.guard, which converts it."
REPLACED = "Its `{method}` is not a plain method of its class. Wrap it in ng.guard."
NO_ROOM = "It has no ordinary __dict__ to keep a guard with. Wrap it in ng.guard."
_OTHER_ACTIONS = "It was sent an action that does not fit its action_space ({detail})."
_OTHER_API = "It does not work as the guard expects ({error})."
_WIDE_ACTIONS = (
    "The actions of {name} have {bounds}, in which a policy can run away. That needs other spaces, "
    "which this command never changes. For a new model, write "
    "`env = ng.guard(env, action_bounds=(-1, 1))`, with the range that the env really uses."
)


@functools.cache  # each copy of an env comes here
def tell(name: str, reason: str) -> None:
    """At once, so that nobody trusts the run for hours, and again in the summary."""
    ledger.enter(unguarded={name: reason})
    if ledger.is_first(("unguarded", name)):
        warn(f"{name} runs unguarded, as it would have without `nanguard run`. {reason}")


@contextlib.contextmanager
def or_unguarded(name: str) -> Iterator[None]:
    """If a guard cannot be set up in this block, the run goes on without it."""
    try:
        yield
    except (NanGuardError, NanGuardWarning):
        raise
    except Exception as error:
        tell(name, of_error(error))


def of_error(error: Exception) -> str:
    """For an error that the guard has raised, while it was being made or was reading a call."""
    is_refusal = type(error) in (TypeError, ValueError) and str(error).endswith(".")
    return (
        str(error)
        if is_refusal
        else _OTHER_API.format(error=f"{type(error).__name__}: {error}"[:200])
    )


def of_misreading(guard: Guard, faulty: list[Inspection], misread: Fault | None) -> str | None:
    """If what looks like a fault may only be the way in which this env works."""
    malformed = [one for found in faulty for one in found.faults if one.kind == "malformed"]
    if malformed and malformed[0].side == "policy":
        return _OTHER_ACTIONS.format(detail=malformed[0].detail)
    if (
        malformed
        and is_batch(guard.env)
        and guard.stats()["steps"] <= outermost(guard.env, "num_envs")
    ):
        misread = malformed[0]
    return messages.never_fitted(misread) if misread else None


def advice_on_actions(guard: Guard) -> list[str]:
    """A simulator's actions are meant to have no bounds."""
    found = [] if is_simulator(guard.env) else guard.action_spaces()
    every = [box for space in found for *_, box in boxes(space, "action")]
    bounds = "no bounds" if any(map(is_unbounded, every)) else "huge bounds"
    is_wide = any(is_unbounded(box) or is_huge(box) for box in every)
    return [_WIDE_ACTIONS.format(name=type(guard.env).__name__, bounds=bounds)] if is_wide else []
