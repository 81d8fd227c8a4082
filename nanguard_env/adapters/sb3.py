"""The guard around a Stable-Baselines3 VecEnv."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from ..faults.masks import KEY, NO_MASK, info_mask
from ..faults.numbers import as_numbers
from ..faults.options import Options
from ..faults.seat import ABSENT
from ..spaces.fields import get, replace, walk
from .batch import Batch, Outcome

_FINAL = "terminal_observation"


class GuardVecEnv(VecEnvWrapper):
    def __init__(self, venv: VecEnv, options: Options) -> None:
        self._batch = Batch(venv, venv.observation_space, venv.action_space, options)
        self._referee, shown = self._batch.referee, self._batch.shown
        super().__init__(venv, shown.observation_space, shown.action_space)
        self._casts = _LossyCasts.watch(venv)

    def reset(self) -> Any:
        try:
            observations = self.venv.reset()
        except Exception as error:
            self._batch.crash(error)
        self.reset_infos = self.venv.reset_infos
        outcome = Outcome(self._uncast(observations), fresh=np.arange(self.num_envs))
        outcome.info_masks = self._masks(self.reset_infos)
        self._batch.check_reset(outcome)
        return outcome.observations

    def step_async(self, actions: Any) -> None:
        self.venv.step_async(self._batch.act(actions))

    def step_wait(self) -> Any:
        try:
            observations, rewards, dones, infos = self.venv.step_wait()
        except Exception as error:
            self._batch.crash(error)
        outcome = Outcome(self._uncast(observations), rewards, dones, dones)
        current = infos
        if np.count_nonzero(dones):
            outcome.fresh = np.asarray(dones).nonzero()[0]
            outcome.terminated, outcome.truncated = np.array(dones), np.array(dones)
            self.reset_infos, current = self.venv.reset_infos, list(infos)
            for row in outcome.fresh.tolist():
                outcome.finals[row] = infos[row].get(_FINAL, ABSENT)
                timed_out = bool(infos[row].get("TimeLimit.truncated"))
                outcome.terminated[row], outcome.truncated[row] = not timed_out, timed_out
                current[row] = self.reset_infos[row]
        outcome.info_masks = self._masks(current)
        self._batch.check_step(outcome)
        if not (outcome.notes or outcome.finals):
            return outcome.observations, outcome.rewards, dones, infos

        changes = {row: {"nanguard": note} for row, note in outcome.notes.items()}
        for row, final in outcome.finals.items():
            if final is not infos[row].get(_FINAL, ABSENT):
                changes.setdefault(row, {})[_FINAL] = final
        if changes:
            infos = list(infos)
            for row, change in changes.items():
                infos[row] = {**infos[row], **change}
        return outcome.observations, outcome.rewards, dones, infos

    def _nanguard_stats(self) -> dict[str, Any]:
        return self._referee.stats()

    def _uncast(self, observations: Any) -> Any:
        return observations if self._casts is None else self._casts.undo(observations)

    def _masks(self, infos: Any) -> tuple[Any, Any] | None:
        if not self._batch.checks_masks or not (KEY in infos[0] or KEY in infos[-1]):
            return None
        masks = [info_mask(info) for info in infos]
        present = [mask is not NO_MASK for mask in masks]
        if not any(present):
            return None
        filler = masks[present.index(True)]
        return [filler if mask is NO_MASK else mask for mask in masks], np.array(present)


class _LossyCasts:
    """DummyVecEnv casts to the space's dtype, and in an integer one NaN becomes a number.

    This stands in for the method that casts, and remembers the values that would be lost.
    """

    def __init__(self, venv: DummyVecEnv, paths: list[Any]) -> None:
        self._venv, self._paths = venv, paths
        self._lost: list[tuple[Any, int, np.ndarray]] = []

    @classmethod
    def watch(cls, venv: Any) -> "_LossyCasts | None":
        if not isinstance(venv, DummyVecEnv):
            return None
        fields = walk(venv.observation_space, "observation")
        paths = [f.path for f in fields if f.space.dtype and f.space.dtype.kind in "biu"]
        if not paths:
            return None
        venv._save_obs = casts = cls(venv, paths)  # type: ignore[method-assign,assignment]
        return casts

    def __call__(self, row: int, observation: Any) -> None:
        for path in self._paths:
            leaf = as_numbers(get(observation, path))
            if leaf is not None and leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                self._lost.append((path, row, leaf.copy()))
                observation = replace(observation, path, np.zeros_like(leaf))
        type(self._venv)._save_obs(self._venv, row, observation)

    def undo(self, observations: Any) -> Any:
        while self._lost:
            path, row, leaf = self._lost.pop()
            batch = get(observations, path).astype(np.float64)
            batch[row] = leaf
            observations = replace(observations, path, batch)
        return observations
