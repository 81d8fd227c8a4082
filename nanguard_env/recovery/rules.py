"""The rules of recovery, as pure functions: what to do about a fault, and how to repair it."""

from typing import Literal, NamedTuple

import numpy as np

from ..faults import ABSENT, FLAGS, KEY, Inspection, StepCheck, Transition
from ..options import FaultReward, Options
from ..spaces import unpack_as
from ..values import quietly
from . import messages
from .state import AgentState

MAX_BRIDGED = 2  # with none a glitch cuts an episode for nothing; more feed it stale steps
RESET_ATTEMPTS = 8
ENDLESS_STEPS = 50_000

Response = Literal["bridged", "cut", "retried", "raised", "warned"]
Faulty = list[tuple[Inspection, AgentState]]


class Decision(NamedTuple):
    """What the guard does about a faulty call, and what it says of that."""

    response: Response
    explanation: str
    is_fatal: bool = False  # it raises our own error, and not the env's


HAND_ON = Decision("warned", messages.HANDED_ON)


def stop(reason: str) -> Decision:
    """The decision to end the run."""
    return Decision("raised", reason, is_fatal=True)


def decide(
    faulty: Faulty,
    options: Options,
    cannot_restart: str | None,
    resets_left: int | None,
    frames: int = 1,
) -> Decision:
    """Decide on the faults of one call. `resets_left` is None unless it was a reset to retry.

    A stack of `frames` observations shows one glitch for that many steps.
    """
    fault, error = faulty[0][0].faults[0], faulty[0][0].raw.error
    if fault.side == "policy":
        return stop(messages.MALFORMED_ACTION if fault.kind == "malformed" else messages.BAD_ACTION)
    if error is not None and (cannot_restart or not options.recovers_from(error)):
        return Decision("raised", cannot_restart or messages.PASSED_ON)
    if error is None and options.on_fault == "raise":
        return stop(messages.ASKED_TO_RAISE)
    if resets_left is not None:
        failed = stop(messages.RESETS_FAILED.format(attempts=RESET_ATTEMPTS))
        return Decision("retried", messages.RETRIED) if resets_left else failed
    if not cannot_restart and any(_fields(found) & {*FLAGS} for found, _ in faulty):
        return Decision("cut", messages.CUT)  # nobody knows whether the episode has ended
    if all(found.raw.ended or _can_bridge(found, state, frames) for found, state in faulty):
        return Decision("bridged", messages.BRIDGED)
    return stop(cannot_restart) if cannot_restart else Decision("cut", messages.CUT)


@quietly
def repair(found: Inspection, state: AgentState, chosen: FaultReward, worst: float) -> Transition:
    """A transition that is safe to hand on. It pays a penalty, or its own reward if lower.

    It never repeats the last good reward: agents learn to cause a fault to collect a prize twice.
    """
    check, repaired = found.check, found.filled
    if repaired.observation is not ABSENT:
        observation = check.observation.repair(repaired.observation, fallback(check, state))
        repaired = repaired._replace(observation=observation)
        if any(fault.field == KEY for fault in found.faults):
            repaired = check.masks.lift(repaired)
    if unsure := _fields(found) & {*FLAGS}:
        terminated = "terminated" not in unsure and repaired.terminated
        repaired = repaired._replace(terminated=terminated, truncated=True)
    if repaired.reward is ABSENT:
        return repaired
    if found.objectives is not None or state.worst_objectives is not None:
        return repaired._replace(reward=_penalty_by_objective(found, state, chosen))
    penalty = worst if chosen == "auto" else chosen
    return repaired._replace(reward=penalty if found.reward is None else min(penalty, found.reward))


def fallback(check: StepCheck, state: AgentState) -> object:
    """The last good observation, or failing that some value of the space."""
    if state.last_good is None:
        return check.observation.blank()
    return unpack_as(check.observed, state.last_good)


def is_echo(faulty: Faulty, frames: int) -> bool:
    """Whether a stack of frames may only be showing an earlier glitch again."""
    return all(
        state.bad_steps % frames and _fields(one) == {"observation"} for one, state in faulty
    )


def _penalty_by_objective(found: Inspection, state: AgentState, chosen: FaultReward) -> np.ndarray:
    own, worst = found.objectives, state.worst_objectives
    penalty = np.zeros_like(own) if worst is None else worst.copy()
    if chosen != "auto":
        penalty[...] = chosen
    if own is not None and found.reward is not None:
        penalty = np.minimum(penalty, own)
    dtype = getattr(found.filled.reward, "dtype", None) if own is not None else None
    return penalty.astype(np.float32 if dtype == np.float32 else np.float64)


def _fields(found: Inspection) -> set[str]:
    return {fault.field.partition(".")[0] for fault in found.faults}


def _can_bridge(found: Inspection, state: AgentState, frames: int) -> bool:
    """A stale mask allows illegal moves, and HER would relabel a held goal as a success."""
    fields = _fields(found)
    has_bad_mask = KEY in fields or found.check.masks.is_spoilt_by(found.faults)
    if has_bad_mask or found.check.has_goals or "env" in fields:
        return False
    has_value_to_hold = state.last_good is not None or "observation" not in fields
    echoes = frames - 1 if fields == {"observation"} else 0
    return has_value_to_hold and state.bad_steps < MAX_BRIDGED + echoes
