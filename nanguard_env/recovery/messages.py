"""What the guard tells people."""

import re
from typing import Any

from ..faults import Fault, Scales, allowing_limit, has_blown_up, size_and_limit
from ..readable import printable

BRIDGED = "The guard repaired the step, and the episode goes on as the env says."
CUT = "The guard cut the episode short, and the run goes on."
HANDED_ON = (
    "That is far beyond anything in this field so far, and one such value can ruin a normaliser or "
    "a critic for the rest of the run. The guard has handed it on unchanged. Pass "
    "on_outlier='repair' to treat it as a fault, or on_outlier='ignore' if the env means it."
)
RELABELLED = (
    "HER asks for goals that were reached, where the distance is exactly 0. Make compute_reward "
    "finite there, or give the reward for a reached goal with the option fill."
)
PENALISED = "Until then the guard pays fault_reward in its place."
TOO_OFTEN = "It has come too often for the run to learn from a penalty in its place."
RETRIED = "The guard resets the env again."
PASSED_ON = "The exception is passed on. To end only the episode, name it in recover_from=."
UNRECORDED = "Nothing was recorded: pass record_dir= to get an incident to replay."
COUNTED = "More faults like it are counted without a warning: see nanguard_env.stats(env)."
WILL_TRACE = "If it comes again, the run names the line that made it."
_REMEDIES = {
    "data": "Mend that data, or the code that makes it.",
    "suspect": "Look at that line first.",
    "unknown": "",
}
BAD_ACTION = (
    "The bad value never reached the env. The fault is on the policy's side: in its weights, its "
    "forward pass, or a wrapper above the guard. To tell which, add NanGuardCallback (SB3), "
    "guard_config (RLlib) or guard_optimizer (torch) from nanguard_env.integrations."
)
MALFORMED_ACTION = (
    "The action never reached the env. The fault is on the policy's side: send a value of "
    "env.action_space."
)
ASKED_TO_RAISE = (
    "The fault is on the env's side. Fix it there, or train through it with on_fault='recover'."
)
_OLD_API_ERROR = re.compile(
    r"expected 5, got 4|reset\(\) (got an unexpected keyword|returned one value)"
)
OLD_API = (
    "In Gymnasium, reset(seed=None, options=None) returns (observation, info), "
    "and step returns (observation, reward, terminated, truncated, info)."
)
RESETS_FAILED = "All {attempts} resets in a row were faulty, so the env's reset() needs fixing."
_GIVE_RESTART = (
    "Pass restart=, a function that resets the rows that it is given and returns their observations"
)
NO_RESTART = (
    "This cannot be bridged, and the guard knows no safe way to restart one sub-env of {batch}. "
    f"{_GIVE_RESTART}."
)
WAITS = "The guard repairs this sub-env's steps until it can be restarted."
HELD = (
    "Sub-env {row} needs a restart, but the rows of this batch may have to end together. So the "
    "guard repairs such a row's steps, at fault_reward, until they all end. If one row can safely "
    "start again alone, pass restart=."
)
TIME_OUT_IGNORED = (
    "The guard ran out this sub-env's episode_length_buf to restart it, but the env did not end "
    f"its episode. {_GIVE_RESTART}."
)
BAD_RESTART = (
    "restart= must return the observations of the rows that it was given ({rows}), or those of "
    "the whole batch ({size}). It returned {found}, which has neither."
)
WHOLE_BATCH = (
    "This is a fault of the whole batch, so no sub-env can be restarted for it. To go on after "
    "one sub-env's exception or malformed value, guard each sub-env."
)
OVER_BUDGET = (
    "{overspent}, which is over fault_budget={budget:g}. The agent may be causing the fault."
)
FIX_OR_PENALISE = (
    "Either fix the env, or teach the agent to avoid the fault: "
    "guard(env, fault_reward={penalty:.6g}, fault_budget=None) makes a faulty step pay "
    "the worst running return seen so far (or -1, if none was negative)."
)
FIX_BLOW_UP = "Fix the env. Its rewards blow up before the fault, so they show no fair penalty."
ENDLESS_EPISODE = (
    "This episode has run for {steps:,} steps, and the env has no time limit. Trainers average the "
    "returns of finished episodes, so until one ends they report a mean return of NaN, or none at "
    "all. Return terminated or truncated, or add gymnasium.wrappers.TimeLimit beneath the guard."
)
INVENTED_BOUNDS = (
    "The action space has no finite bounds, so the guard limits {limits}. "
    "If the env needs another range, pass action_bounds=(low, high)."
)
BELONGS_ABOVE = (
    "{wrapper} is beneath the guard, where it takes in faults before they are repaired. "
    "Put it above: {wrapper}(nanguard_env.guard(env))."
)
OPTIONS_NOT_APPLIED = (
    "This env has a CheckFinite already, so guard() leaves it as it is. But its wrappers are not "
    "those that the options ask for: they differ in {wrappers}. Guard the env beneath them instead."
)
SUB_ENVS_GUARDED = (
    "The sub-envs are guarded already, and their guards act first, with their own options. "
    "Give {options} to those."
)
WORKERS_UNREACHABLE = (
    "The counts are kept by the worker processes, which {state}. Call nanguard_env.stats "
    "between steps, and before close()."
)
CUT_IN_SCORE = (
    "The guard cut an evaluation episode short, so this score does not compare with others. Where "
    "steps cost reward it is too high. Judge by {clean}, which counts only episodes with no "
    "fault, and fix the env."
)
OTHER_ACTIONS = (
    "The model sends actions in {model}, but the evaluation env takes them in {env}, so its score "
    "would be wrong. For a model that was trained without the guard, pass normalize_actions=False "
    "to guard. For any other, guard this env in the same way as the one that it was trained on."
)
HUGE_BOUNDS = (
    "The bounds of {fields} are so wide that they probably stand for infinity. The guard maps "
    "[-1, 1] onto them, so a new policy sends huge actions, and learns worse than it did bare. "
    "Pass the range that the env really uses as action_bounds=(low, high), or keep its units "
    "with normalize_actions=False."
)
_NEVER_FITTED = (
    "{field} has never had its declared type and size, so the guard may be misreading this env, "
    "and repairs nothing. {way_out}"
)
_REWARDS = (
    "For a vector of objectives, give the env a reward_space of that shape. For several agents, "
    "guard a PettingZoo or RLlib env around it, and for a batch a VectorEnv. Or make the reward "
    "one number in a wrapper beneath the guard."
)
_OBSERVATIONS = (
    "Make observation_space describe what the env returns. For several agents, guard a PettingZoo "
    "or RLlib env around it, and for a batch a VectorEnv."
)


def never_fitted(fault: Fault) -> str:
    """Why a field that was malformed from the start stops the run."""
    way_out = _REWARDS if fault.field == "reward" else _OBSERVATIONS
    return _NEVER_FITTED.format(field=fault.field, way_out=way_out)


def symptom(fault: Fault, other_fields: list[str]) -> str:
    """One sentence."""
    what = str(fault)
    if other_fields:
        more = f" and {len(other_fields) - 2} more fields" if other_fields[3:] else ""
        what += f", with faults in {', '.join(other_fields[: 2 if more else 3])}{more} too"
    return f"{what[0].upper()}{what[1:]}."


def explained(fault: Fault, explanation: str, scales: Scales) -> str:
    """What comes of the fault, and the option to pass if the env means it."""
    if fault.kind == "empty_mask":
        return f"{explanation} If the env means it, pass check_masks=False."
    if fault.kind == "outlier" and explanation != HANDED_ON:
        return f"{explanation} If the env means it, pass on_outlier='ignore'."
    if fault.kind == "exception" and _OLD_API_ERROR.search(fault.detail):
        return f"The env seems to follow the old Gym API. {OLD_API}"
    if limit := allowing_limit(fault):
        is_from_start = fault.step <= 1
        if is_from_start or not has_blown_up(scales, fault.field, size_and_limit(fault)[0]):
            option = f"max_magnitude={{{fault.field!r}: {limit:g}}}"
            return f"{explanation} If the env means it, pass {option}."
    return explanation


def remedy(fault: Fault, origin_kind: str) -> str:
    """The one thing to do about an origin."""
    can_fill = fault.kind in ("nan", "inf") and fault.field.startswith(("observation", "reward"))
    if origin_kind == "constant" and can_fill:
        key = "nan" if fault.kind == "nan" else "neginf" if "-" in fault.detail else "posinf"
        option = f"fill={{{fault.field!r}: {{{key!r}: 0.0}}}}"
        return f"Fix that line. If the env means it, choose a stand-in, as in {option}."
    return _REMEDIES.get(origin_kind, "Fix that line.")


def with_origin(body: str, origin: Any, pointer: str) -> str:
    """A whole message. It begins with the cause, if that is known."""
    if origin is None:
        parts = [body, pointer]
    elif origin.kind == "unknown":
        parts = [body, f"Origin: {origin}", pointer]
    else:
        parts = [f"Origin: {origin}", body, pointer]
    return printable("\n".join(parts))
