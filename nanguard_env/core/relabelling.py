"""The rewards that HER asks a goal env for, with `compute_reward`. No step ever shows them."""

import dataclasses
from typing import Any

import numpy as np

from ..faults import RELABELLED, Inspection, StepCheck, Transition
from ..values import as_numbers


def inspect_relabelled(
    check: StepCheck, rewards: Any, goals: tuple[Any, ...]
) -> tuple[Any, Inspection | None]:
    """The rewards after `fill`, and an inspection of the first bad one with its goals."""
    rewards = check.reward.fill(rewards)
    is_bad = bad_rewards(check, rewards)
    if not is_bad.any():
        return rewards, None
    at = int(is_bad.argmax())
    reward = np.ravel(rewards)[at]
    names = "achieved_goal", "desired_goal"
    seen = {name: _row(goal, at, is_bad.size) for name, goal in zip(names, goals, strict=False)}
    faults = [dataclasses.replace(one, field=RELABELLED) for one in check.reward.faults(reward)]
    return rewards, check.blame(Transition(0, seen, reward), faults)


def bad_rewards(check: StepCheck, rewards: object) -> np.ndarray:
    """Which of them are faults. What is no numbers is left to the caller."""
    array = as_numbers(rewards)
    return np.zeros(0, bool) if array is None else ~check.reward.is_in_range(array)


def _row(goals: Any, at: int, count: int) -> object:
    return goals[at] if np.ndim(goals) > 1 and len(goals) == count else goals
