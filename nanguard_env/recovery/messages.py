"""What the guard tells people."""

import re

from ..checks.fault import Fault
from ..errors import printable

BRIDGED = "The guard repaired the step, and the episode goes on as the env says."
CUT = "The guard cut the episode short, and the run goes on."
RETRIED = "The guard resets the env again."
PASSED_ON = "The exception is passed on. To end only the episode, name it in recover_from=."
UNRECORDED = "Nothing was recorded: pass record_dir= to get an incident to replay."
COUNTED = "More faults like it are counted without a warning: see nanguard_env.stats(env)."
BAD_ACTION = (
    "The action never reached the env. The fault is on the policy's side: its weights have "
    "probably diverged, so resume from an earlier checkpoint. To catch that as it starts, add "
    "NanGuardCallback (SB3), guard_config (RLlib) or guard_optimizer (torch) from "
    "nanguard_env.integrations."
)
MALFORMED_ACTION = (
    "The action never reached the env. The fault is on the policy's side: send a value of "
    "env.action_space."
)
ASKED_TO_RAISE = (
    "The fault is on the env's side. Fix it there, or train through it with on_fault='recover'."
)
_OLD_API_ERROR = re.compile(r"expected 5, got 4|reset\(\) got an unexpected keyword argument")
_OLD_API = (
    "The env seems to follow the old Gym API. In Gymnasium, reset(seed=None, options=None) returns "
    "(observation, info), and step returns (observation, reward, terminated, truncated, info)."
)


def about(fault: Fault, explanation: str, pointer: str) -> str:
    """A whole message: the fault, what comes of it, and where its incident is."""
    if fault.kind == "empty_mask":
        explanation += " If the env means it, pass check_masks=False."
    elif fault.kind == "exception" and _OLD_API_ERROR.search(fault.detail):
        explanation = _OLD_API
    what = str(fault)
    return printable(f"{what[0].upper()}{what[1:]}. {explanation}\n{pointer}")


def resets_failed(attempts: int) -> str:
    """Why the run stops, when no reset is clean."""
    return f"All {attempts} resets in a row were faulty, so the env's reset() needs fixing."


def over_budget(overspent: str, budget: float, worst_return: float) -> str:
    """Why the run stops, when faults are too frequent."""
    return (
        f"{overspent}, which is over fault_budget={budget:g}. The agent may be causing the fault. "
        "Either replay the incident and fix the env, or teach the agent to avoid it: "
        f"guard(env, fault_reward={worst_return:.6g}, fault_budget=None) makes a faulty step pay "
        "the worst running return seen so far (or -1, if none was negative)."
    )


def endless_episode(steps: int) -> str:
    """The warning of an episode that does not end."""
    return (
        f"This episode has run for {steps:,} steps, and the env has no time limit. Trainers "
        "average the returns of finished episodes, so until one ends they report a mean return "
        "of NaN, or none at all. Return terminated or truncated, or add "
        "gymnasium.wrappers.TimeLimit beneath the guard."
    )


def invented_bounds(chosen: list[str]) -> str:
    """The warning of action bounds that the guard chose."""
    return (
        f"The action space has no finite bounds, so the guard limits {'; '.join(chosen)}. "
        "If the env needs another range, pass action_bounds=(low, high)."
    )


def belongs_above(wrapper: str) -> str:
    """The warning of a wrapper that a fault would spoil."""
    return (
        f"{wrapper} is beneath the guard, where it takes in faults before they are repaired. "
        f"Put it above: {wrapper}(nanguard_env.guard(env))."
    )


def options_not_applied(wrappers: list[str]) -> str:
    """The warning of a `guard` call that finds only part of what it asks for in place."""
    return (
        "This env has a CheckFinite already, so guard() leaves it as it is. But its wrappers are "
        f"not those that the options ask for: they differ in {', '.join(wrappers)}. Guard the env "
        "that is beneath them instead."
    )


def sub_envs_guarded(names: list[str]) -> str:
    """The warning of options that a guard around guarded sub-envs cannot apply in full."""
    return (
        "The sub-envs are guarded already, and their guards act first, with their own options. "
        f"Give {', '.join(names)} to those."
    )
