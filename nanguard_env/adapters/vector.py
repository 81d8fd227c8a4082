import copy
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import DictInfoToList

from ..checks import ABSENT, KEY, mask_row
from ..core.batch import BatchGuard, BatchResult
from ..options import Options
from ..stack import layers
from ..transparent import Transparent
from .batches import batch_limits, nan_rows, true_single_action_space


class GuardVectorEnv(Transparent, gym.vector.VectorWrapper):
    """The adapter for a Gymnasium VectorEnv, in each of its autoreset modes."""

    env: Any

    def __init__(self, env: gym.vector.VectorEnv, options: Options) -> None:
        super().__init__(env)
        if any(isinstance(layer, DictInfoToList) for layer in layers(env)):
            raise ValueError("DictInfoToList belongs above the guard: DictInfoToList(guard(envs)).")
        limits = batch_limits(env, "gymnasium.make_vec(nanguard_env.register(env_id), 8)")
        actions = true_single_action_space(env, env.single_action_space)
        self._guard = BatchGuard(env, options, limits, env.single_observation_space, actions)
        guarded = self._guard.check
        if guarded.observation_space is not env.single_observation_space:
            self.single_observation_space = guarded.observation_space
            self.observation_space = batch_space(guarded.observation_space, env.num_envs)
        if guarded.action_space is not env.single_action_space:
            self.single_action_space = guarded.action_space
            self.action_space = batch_space(guarded.action_space, env.num_envs)
        # The attribute comes first: Gymnasium's vector envs share one metadata dict per env class.
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self._mode = getattr(mode, "value", mode) or "NextStep"
        self._ended: list[int] = []
        self._become_transparent()

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self._checked_reset(self.env.reset, seed=seed, options=options)

    def step(self, actions: object) -> Any:
        return self._checked_step(self._guard.call(self.env.step, self._guard.admit(actions)))

    # An AsyncVectorEnv has these too, and they must not lead round the guard.

    def reset_wait(self, *args: object, **kwargs: object) -> Any:
        return self._checked_reset(self.env.reset_wait, *args, **kwargs)

    def step_async(self, actions: object) -> None:
        self.env.step_async(self._guard.admit(actions))

    def step_wait(self, *args: object, **kwargs: object) -> Any:
        return self._checked_step(self._guard.call(self.env.step_wait, *args, **kwargs))

    def _checked_reset(self, reset: Callable[..., Any], *args: object, **kwargs: Any) -> Any:
        chosen = (kwargs.get("options") or {}).get("reset_mask", np.ones(self.num_envs, bool))
        observations, infos = self._guard.call(reset, *args, **kwargs)
        result = BatchResult(observations, np.flatnonzero(chosen).tolist(), _masks(infos))
        self._ended = [row for row in self._ended if not chosen[row]]
        self._guard.check_reset(result)
        return result.observations, infos

    def _checked_step(self, returned: Any) -> Any:
        observations, rewards, terminated, truncated, infos = returned
        result = BatchResult(observations, [], _masks(infos), rewards, terminated, truncated)
        ended = np.logical_or(np.asarray(terminated), np.asarray(truncated)).nonzero()[0].tolist()
        if ended:
            result.unsure = nan_rows(terminated) + nan_rows(truncated)
        finals = infos.get("final_obs")
        if self._mode == "NextStep":
            result.fresh, self._ended = self._ended, ended
        elif self._mode == "SameStep":
            result.fresh = ended
            result.finals = {row: ABSENT if finals is None else finals[row] for row in ended}
        self._guard.check_step(result)

        if result.finals and finals is not None:
            infos = {**infos, "final_obs": copy.copy(finals)}
            for row, final in result.finals.items():
                infos["final_obs"][row] = final
        for row, note in result.notes.items():
            infos = self._add_info(dict(infos), {"nanguard": note}, row)
        return result.observations, result.rewards, result.terminated, result.truncated, infos

    def close(self, **kwargs: object) -> None:
        self._guard.close()
        super().close(**kwargs)


def _masks(infos: dict[str, Any]) -> object:
    masks, present = infos.get(KEY, ABSENT), infos.get(f"_{KEY}")
    if present is None or present.all():
        return masks
    return [mask_row(masks, row) if has_one else ABSENT for row, has_one in enumerate(present)]
