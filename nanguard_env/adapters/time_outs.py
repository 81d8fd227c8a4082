"""Restarting a simulator's row by running out its clock, which is `episode_length_buf`."""

import contextlib
from typing import Any

import numpy as np

from ..batch.restarts import Restarts
from ..libraries.isaac_lab import counted_as_failures
from ..stack import innermost, outermost, takes_keyword
from ..values.tensors import beside, on_host, writable

_CLOCK, _LIMIT = "episode_length_buf", "max_episode_length"


def with_time_outs(restarts: Restarts, env: object) -> Restarts:
    """Those ways and a time-out, if the env or one beneath it has a clock."""
    if outermost(env, _CLOCK) is None:  # Isaac Lab's converter of teams calls itself unwrapped
        env = getattr(innermost(env), "__dict__", {}).get("env")
    if outermost(env, _CLOCK) is None or outermost(env, _LIMIT) is None:
        return restarts
    clock = _Clock(env)
    return restarts._replace(
        time_out=clock.run_out, while_timing_out=clock.as_failures, end_together=clock.is_shared
    )


class _Clock:
    def __init__(self, env: Any) -> None:
        self._env, self._base = env, innermost(env)
        self._resets_rows = takes_keyword(getattr(self._base, "reset", None), "env_ids")

    def run_out(self, rows: list[int]) -> None:
        """To one short of the limit, since envs compare with it by ==, >= or >."""
        steps = outermost(self._env, _CLOCK)
        with writable(steps):
            steps[rows] = beside(steps, self._limits()[rows] - 1, steps.dtype)

    def as_failures(self, rows: list[int]) -> contextlib.AbstractContextManager[None]:
        return counted_as_failures(self._base, rows)

    def is_shared(self, has_ended: bool) -> bool:
        """Whether nothing shows that a row may end alone. Isaac Lab's Factory tasks forbid it.

        rsl_rl's runner staggers the clocks, so its own envs are trusted until their first ending.
        """
        is_isaac_lab = getattr(self._base, "is_vector_env", False)
        if self._resets_rows or not (is_isaac_lab or has_ended):
            return False
        steps = on_host(outermost(self._env, _CLOCK))
        return bool((steps == steps[0]).all() and (steps <= self._limits()).all())

    def _limits(self) -> np.ndarray:
        limit = np.ceil(on_host(outermost(self._env, _LIMIT)))
        return np.broadcast_to(limit, outermost(self._env, "num_envs"))
