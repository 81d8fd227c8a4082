import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper

from ..batch.guard import BatchGuard
from ..batch.restarts import Restarts
from ..batch.result import BatchResult, Changes, nan_rows
from ..core.evaluation import review_evaluation
from ..faults import ABSENT, KEY, info_mask
from ..options import Options
from ..spaces import Path, children, get, replace, require_known_fields, walk
from ..stack import has_sub_envs
from ..transparent import Transparent
from ..values import as_numbers
from .batches import batch_limits, true_single_action_space
from .sb3_monitors import MonitorsBeneath, beneath_vec_monitor, counted_by

_FINAL = "terminal_observation"


class GuardVecEnv(VecEnvWrapper, Transparent):
    """The adapter for an SB3 VecEnv, which keeps a row's last observation in its info."""

    def __init__(self, venv: VecEnv, options: Options) -> None:
        actions = true_single_action_space(venv, venv.action_space)
        require_known_fields(options, [venv.observation_space], [actions])
        self._batch = batch = beneath_vec_monitor(venv)
        restarts = Restarts("SameStep", self._reset_rows if _resets_one(batch) else None)
        limits = batch_limits(batch, "make_vec_env(lambda: nanguard_env.guard(make_env()), 8)")
        spaces = venv.observation_space, actions
        self._guard = BatchGuard(batch, options, limits, restarts, spaces)
        super().__init__(venv, self._guard.check.observation_space, self._guard.check.action_space)
        self._casts = _LossyCasts(batch)
        self._monitors = MonitorsBeneath(batch) if has_sub_envs(batch) else None
        self._has_parts = children(actions) is not None
        self._become_transparent()

    def reset(self) -> Any:
        observations = self._guard.call(self.venv.reset)
        self.reset_infos, rows = self._batch.reset_infos, list(range(self.num_envs))
        result = BatchResult(self._casts.undo(observations), rows, self._masks(self.reset_infos))
        self._guard.check_reset(result)
        if result.changes is not None:
            self._note_resets(result.changes)
        review_evaluation(None)
        return result.observations

    def step_async(self, actions: Any) -> None:
        if self._has_parts and not isinstance(actions, Mapping):
            self.venv.step_async(self._guard.admit_rows(actions))  # type: ignore[arg-type]
        else:
            self.venv.step_async(self._guard.admit(actions))

    def step_wait(self) -> Any:
        step = self._repaired_step()
        return step if self._batch is self.venv else counted_by(self.venv, step)

    def close(self) -> None:
        self._guard.close()
        super().close()

    def _repaired_step(self) -> Any:
        observations, rewards, dones, infos = self._guard.call(self._batch.step_wait)
        ended, current = np.asarray(dones).nonzero()[0].tolist(), infos
        result = BatchResult(self._casts.undo(observations), ended, ABSENT, rewards, dones, dones)
        if ended:
            result.terminated, result.truncated = np.array(dones), np.array(dones)
            reset_infos, current = self._batch.reset_infos, list(infos)
            if reset_infos is not self.reset_infos:  # a write is slow, as it may be the env's
                self.reset_infos = reset_infos
            for row in ended:
                result.finals[row] = infos[row].get(_FINAL, ABSENT)
                timed_out = bool(infos[row].get("TimeLimit.truncated"))
                result.terminated[row], result.truncated[row] = not timed_out, timed_out
                current[row] = reset_infos[row]
            if unsure := nan_rows(dones):
                result.unsure, result.terminated[unsure] = unsure, np.nan
                dones = np.asarray(dones) != 0
        result.info_masks = self._masks(current)
        self._guard.check_step(result)
        if not (ended or result.changes):
            return result.observations, result.rewards, dones, infos

        extra: dict[int, dict[str, Any]] = {}
        for row, final in result.finals.items():
            if final is not infos[row].get(_FINAL, ABSENT):
                extra[row] = {_FINAL: final}
        if (changes := result.changes) is not None:
            self._note_resets(changes)
            for row, note in changes.notes.items():
                extra.setdefault(row, {})["nanguard"] = note
            for row in (*result.unsure, *changes.cut):
                extra.setdefault(row, {})["TimeLimit.truncated"] = True
            if changes.cut:
                dones = np.array(dones)
                dones[changes.cut] = True
            for row, episode in self._mended_episodes(rewards, result, infos):
                extra.setdefault(row, {})["episode"] = episode
        if extra:
            infos = [one | extra[at] if at in extra else one for at, one in enumerate(infos)]
        return result.observations, result.rewards, dones, infos

    def _beneath(self) -> object:
        return self.venv

    def _reset_rows(self, rows: list[int]) -> object:
        return self.venv.env_method("reset", indices=rows)

    def _mended_episodes(
        self, raw_rewards: Any, result: BatchResult, infos: Sequence[dict[str, Any]]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        if self._monitors is None or result.changes is None:
            return
        repaired = np.flatnonzero(np.not_equal(raw_rewards, result.rewards)).tolist()
        for row in sorted({*repaired, *result.changes.cut}):
            paid = float(result.rewards[row]) if row in repaired else None
            if episode := self._monitors.mend(row, infos[row], paid, row in result.changes.cut):
                yield row, episode

    def _note_resets(self, changes: Changes) -> None:
        if changes.infos:
            infos = [changes.infos.get(row, one) for row, one in enumerate(self._batch.reset_infos)]
            self.reset_infos = self._batch.reset_infos = infos

    def _masks(self, infos: Sequence[dict[str, Any]]) -> object:
        has_masks = self._guard.check.masks.enabled and any(info and KEY in info for info in infos)
        return list(map(info_mask, infos)) if has_masks else ABSENT


def _resets_one(venv: VecEnv) -> bool:
    """A wrapper would not see such a reset, and a strict Monitor refuses it."""
    if not isinstance(venv, DummyVecEnv | SubprocVecEnv):
        return False
    return not venv.has_attr("allow_early_resets") or all(venv.get_attr("allow_early_resets"))


class _LossyCasts:
    """DummyVecEnv casts to the space's dtype, and in an integer one NaN becomes a number.

    This stands in for the method that casts, and remembers the values that would be lost.
    """

    def __init__(self, venv: VecEnv) -> None:
        fields = walk(venv.observation_space, "observation")
        self._paths = [f.path for f in fields if f.space.dtype and f.space.dtype.kind in "biu"]
        self._lost: list[tuple[Path, int, np.ndarray]] = []
        if self._paths and isinstance(venv, DummyVecEnv):
            self._save = functools.partial(type(venv)._save_obs, venv)  # noqa: SLF001
            vars(venv)["_save_obs"] = self

    def __call__(self, row: int, observation: Any) -> None:
        for path in self._paths:
            leaf = as_numbers(get(observation, path))
            if leaf is not None and leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                self._lost.append((path, row, leaf.copy()))
                observation = replace(observation, path, np.zeros_like(leaf))
        self._save(row, observation)

    def undo(self, observations: object) -> object:
        while self._lost:
            path, row, leaf = self._lost.pop()
            batch = get(observations, path).astype(np.float64)
            batch[row] = leaf
            observations = replace(observations, path, batch)
        return observations
