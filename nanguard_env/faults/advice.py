"""What the guard tells people."""

import re

RESPONSES = {
    "bridged": "The guard repaired the step, and the episode goes on as the env says.",
    "cut": "The guard cut the episode short, and the run goes on.",
    "retried": "The guard resets the env again.",
    "raised": "The exception is passed on. To end only the episode, name it in recover_from=.",
}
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
OLD_API_ERROR = re.compile(r"expected 5, got 4|reset\(\) got an unexpected keyword argument")
OLD_API = (
    "The env seems to follow the old Gym API. In Gymnasium, reset(seed=None, options=None) returns "
    "(observation, info), and step returns (observation, reward, terminated, truncated, info)."
)
BATCH_CANNOT_CUT = (
    "This cannot be bridged, and a guard around a whole batch cannot restart one sub-env. Guard "
    "each sub-env instead: make_vec_env(lambda: nanguard_env.guard(make_env()), n_envs=8) in SB3, "
    "or gymnasium.make_vec(nanguard_env.register(env_id), 8)."
)


def resets_failed(attempts: int) -> str:
    return f"All {attempts} resets in a row were faulty, so the env's reset() needs fixing."


def over_budget(overspent: str, budget: float, worst_return: float) -> str:
    return (
        f"{overspent}, which is over fault_budget={budget:g}. The agent may be causing the fault. "
        "Either replay the incident and fix the env, or teach the agent to avoid it: "
        f"guard(env, fault_reward={worst_return:.6g}, fault_budget=None) makes a faulty step pay "
        "the worst running return seen so far (or -1, if none was negative)."
    )


def endless_episode(steps: int) -> str:
    return (
        f"This episode has run for {steps:,} steps, and the env has no time limit. Trainers "
        "average the returns of finished episodes, so until one ends they report a mean return "
        "of NaN, or none at all. Return terminated or truncated, or add "
        "gymnasium.wrappers.TimeLimit beneath the guard."
    )


def invented_bounds(chosen: list[str]) -> str:
    return (
        f"The action space has no finite bounds, so the guard limits {'; '.join(chosen)}. "
        "If the env needs another range, pass action_bounds=(low, high)."
    )


def belongs_above(wrapper: str) -> str:
    return (
        f"{wrapper} is beneath the guard, where it takes in faults before they are repaired. "
        f"Put it above: {wrapper}(nanguard_env.guard(env))."
    )
