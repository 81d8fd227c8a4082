"""The guard around a Gymnasium VectorEnv."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import DictInfoToList

from ..faults.masks import KEY
from ..faults.options import Options
from ..faults.seat import ABSENT
from ..incidents.recipe import layers
from .batch import Batch, Outcome


class GuardVectorEnv(gym.vector.VectorWrapper):
    def __init__(self, env: gym.vector.VectorEnv, options: Options) -> None:
        super().__init__(env)
        if any(isinstance(layer, DictInfoToList) for layer in layers(env)):
            raise ValueError("DictInfoToList belongs above the guard: DictInfoToList(guard(envs)).")
        self._batch = Batch(env, env.single_observation_space, env.single_action_space, options)
        self._referee, shown = self._batch.referee, self._batch.shown
        if shown.observation_space is not env.single_observation_space:
            self.single_observation_space = shown.observation_space
            self.observation_space = batch_space(shown.observation_space, env.num_envs)
        if shown.action_space is not env.single_action_space:
            self.single_action_space = shown.action_space
            self.action_space = batch_space(shown.action_space, env.num_envs)
        # The attribute comes first: Gymnasium's vector envs share one metadata dict per env class.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._mode = getattr(mode, "value", mode) or "NextStep"
        self._ended = np.zeros(0, int)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        chosen = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))
        try:
            observations, infos = self.env.reset(seed=seed, options=options)
        except Exception as error:
            self._batch.crash(error)
        outcome = Outcome(observations, fresh=np.flatnonzero(chosen), info_masks=_masks(infos))
        self._ended = np.setdiff1d(self._ended, outcome.fresh)
        self._batch.check_reset(outcome)
        return outcome.observations, infos

    def step(self, actions: Any) -> Any:
        actions = self._batch.act(actions)
        try:
            observations, rewards, terminated, truncated, infos = self.env.step(actions)
        except Exception as error:
            self._batch.crash(error)
        outcome = Outcome(observations, rewards, terminated, truncated, info_masks=_masks(infos))
        ended = np.logical_or(np.asarray(terminated), np.asarray(truncated)).nonzero()[0]
        if self._mode == "NextStep":
            outcome.fresh, self._ended = self._ended, ended
        elif self._mode == "SameStep" and len(ended):
            outcome.fresh = ended
            finals = infos.get("final_obs")
            outcome.finals = {
                row: ABSENT if finals is None else finals[row] for row in ended.tolist()
            }
        self._batch.check_step(outcome)

        if outcome.finals and "final_obs" in infos:
            infos = {**infos, "final_obs": copy.copy(infos["final_obs"])}
            for row, final in outcome.finals.items():
                infos["final_obs"][row] = final
        for row, note in outcome.notes.items():
            infos = self._add_info(dict(infos), {"nanguard": note}, row)
        return outcome.observations, outcome.rewards, terminated, truncated, infos

    def _nanguard_stats(self) -> dict[str, Any]:
        return self._referee.stats()


def _masks(infos: Any) -> tuple[Any, Any] | None:
    return (infos[KEY], infos.get(f"_{KEY}", True)) if KEY in infos else None
