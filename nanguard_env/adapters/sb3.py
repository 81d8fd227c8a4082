"""The adapter for an SB3 VecEnv."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecEnvWrapper,
    VecMonitor,
    unwrap_vec_normalize,
)

from ..batch.guard import BatchGuard
from ..batch.layouts.sb3 import SB3Layout
from ..batch.restarts import Restarts
from ..batch.rows import stack_rows
from ..batch.screen import NumpyScreen
from ..libraries.sb3 import MonitorsBeneath, counted_by, filter_observations
from ..options import Options
from ..spaces import Keys, boxes, children, get, replace, require_known_fields, walk
from ..stack import has_sub_envs, innermost, is_simulator
from ..transparent import Transparent
from ..values import as_numbers
from .batches import batch_limits, true_single_action_space, with_own_scale
from .time_outs import with_time_outs


class GuardVecEnv(VecEnvWrapper, Transparent):
    """A VecMonitor right beneath it is left to count each step once that is repaired."""

    def __init__(self, venv: Any, options: Options) -> None:
        spaces = venv.observation_space, true_single_action_space(venv, venv.action_space)
        require_known_fields(options, spaces[:1], spaces[1:])
        self._batch = batch = venv.venv if type(venv).step_wait is VecMonitor.step_wait else venv
        layout = SB3Layout(batch, MonitorsBeneath(batch) if has_sub_envs(batch) else None)
        restarts = Restarts(now=self._reset_rows if _resets_one(batch) else None)
        if is_simulator(innermost(batch)):  # as under Isaac Lab's Sb3VecEnvWrapper
            options = with_own_scale(options)
            if unwrap_vec_normalize(batch) is None:  # whose statistics no restart would mend
                restarts = with_time_outs(restarts, batch)
        limits = batch_limits(batch, "make_vec_env(lambda: nanguard_env.guard(make_env()), 8)")
        self._guard = BatchGuard(batch, options, spaces, NumpyScreen(), layout, restarts, limits)
        super().__init__(venv, self._guard.check.observation_space, self._guard.check.action_space)
        self._casts = _LossyCasts(batch)
        self._has_parts = children(spaces[1]) is not None
        self._has_own_step = type(batch).step is not VecEnv.step  # a native one may have no other
        self._become_transparent()

    def reset(self) -> Any:
        observations = self._casts.undo(self._guard.call(self.venv.reset))
        infos, rows = self._batch.reset_infos, list(range(self.num_envs))
        observations, self.reset_infos = self._guard.reset(observations, infos, rows)
        self._guard.review_reset(None)
        return observations

    def step(self, actions: Any) -> Any:
        if self._has_own_step:
            return self._checked(self._guard.call(self._batch.step, self._admit(actions)))
        self.step_async(actions)
        return self.step_wait()

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(self._admit(actions))

    def step_wait(self) -> Any:
        return self._checked(self._guard.call(self._batch.step_wait))

    def env_method(self, method_name: str, *args: Any, **keywords: Any) -> list[Any]:
        results, guard = super().env_method(method_name, *args, **keywords), self._guard
        if method_name == "compute_reward" and guard.check.has_goals:
            return [guard.relabelled(guard.check, rewards, args) for rewards in results]
        return results

    def close(self) -> None:
        self._guard.close()
        super().close()

    def _beneath(self) -> object:
        return self.venv

    def _admit(self, actions: Any) -> Any:
        if self._has_parts and not isinstance(actions, Mapping):
            return self._admit_by_row(list(actions))
        return self._guard.admit(actions)

    def _checked(self, returned: Any) -> Any:
        (observations, rewards, dones, infos), batch = returned, self._batch
        step = self._guard.step((self._casts.undo(observations), rewards, dones, infos))
        if batch.reset_infos is not self.reset_infos:  # a write is slow, as it may be the env's
            self.reset_infos = batch.reset_infos
        return step if batch is self.venv else counted_by(self.venv, step)

    def _admit_by_row(self, rows: list[Any]) -> Any:
        """Dict or Tuple actions come as one for each sub-env."""
        space = self._guard.check.acted
        mapped = self._guard.admit(stack_rows(space, rows))
        for _, path, _ in boxes(space, "action"):
            rows = [replace(one, path, get(mapped, path)[at]) for at, one in enumerate(rows)]
        return rows

    def _reset_rows(self, rows: list[int]) -> object:
        return self.venv.env_method("reset", indices=rows)


def _resets_one(venv: VecEnv) -> bool:
    """A wrapper would not see such a reset, and a strict Monitor refuses it."""
    if not isinstance(venv, DummyVecEnv | SubprocVecEnv):
        return False
    return not venv.has_attr("allow_early_resets") or all(venv.get_attr("allow_early_resets"))


class _LossyCasts:
    """DummyVecEnv casts to the space's dtype, and in an integer one NaN becomes a number.

    This sees each observation before that, and remembers the values that would be lost.
    """

    def __init__(self, venv: VecEnv) -> None:
        fields = walk(venv.observation_space, "observation")
        self._paths = [f.path for f in fields if f.space.dtype and f.space.dtype.kind in "biu"]
        self._lost: list[tuple[Keys, int, np.ndarray]] = []
        if self._paths and isinstance(venv, DummyVecEnv):
            filter_observations(venv, self._set_aside)

    def _set_aside(self, row: int, observation: Any) -> object:
        for path in self._paths:
            leaf = as_numbers(get(observation, path))
            if leaf is not None and leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                self._lost.append((path, row, leaf.copy()))
                observation = replace(observation, path, np.zeros_like(leaf))
        return observation

    def undo(self, observations: object) -> object:
        while self._lost:
            path, row, leaf = self._lost.pop()
            batch = get(observations, path).astype(np.float64)
            batch[row] = leaf
            observations = replace(observations, path, batch)
        return observations
