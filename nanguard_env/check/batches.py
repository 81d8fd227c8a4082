"""What `check` does differently for a batch."""

import dataclasses
from typing import Any

from ..batch.sub_envs import stats_of_sub_envs
from ..errors import NanGuardError
from ..options import Options
from ..stack import has_sub_envs, is_simulator
from .search import Search


def options_for_batch(env: object, options: Options) -> Options:
    """A simulator's actions have no bounds to search within."""
    if has_sub_envs(env) and stats_of_sub_envs(env):
        raise NanGuardError(
            "The sub-envs are guarded, so this batch shows none of their faults. Check what makes "
            "one sub-env instead."
        )
    if is_simulator(env) and options.action_bounds == "auto":
        return dataclasses.replace(options, action_bounds=(-1, 1))
    return options


def review_batch(search: Search) -> list[str]:
    """Give the findings the origins that a trace has shown. Returns the notes on the batch."""
    guard: Any = search.guard
    notes = [f"Each step was one of all {guard.size:,} sub-envs."]
    if search.findings and has_sub_envs(guard.env):
        notes.append("To find the line that makes a fault, check what makes one sub-env.")
    if guard.limits.restart:
        notes.append("No way is known to restart one sub-env, so a lasting fault needs restart=.")
    return notes
