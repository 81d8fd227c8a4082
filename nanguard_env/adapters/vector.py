"""The adapter for a Gymnasium VectorEnv."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers.vector import DictInfoToList

from ..batch.guard import BatchGuard
from ..batch.layouts.gymnasium import GymnasiumLayout
from ..batch.screen import NumpyScreen
from ..batch.tensors.screen import TensorScreen
from ..options import Options
from ..spaces import require_known_fields
from ..stack import layers
from ..transparent import Transparent
from ..values.tensors import on_host
from .batches import batch_limits, true_single_action_space
from .vector_restarts import declared_mode, is_mani_skill, known_restarts


class GuardVectorEnv(Transparent, gym.vector.VectorWrapper):
    """It works in each of the modes of autoreset."""

    env: Any

    def __init__(self, env: gym.vector.VectorEnv, options: Options) -> None:
        super().__init__(env)
        if any(isinstance(layer, DictInfoToList) for layer in layers(env)):
            raise ValueError("DictInfoToList belongs above the guard: DictInfoToList(guard(envs)).")
        spaces = (
            env.single_observation_space,
            true_single_action_space(env, env.single_action_space),
        )
        require_known_fields(options, spaces[:1], spaces[1:])
        final_key = "final_observation" if is_mani_skill(env) else "final_obs"
        layout = GymnasiumLayout(declared_mode(env), final_key)
        is_numpy = type(env) in (gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv)
        screen = NumpyScreen() if is_numpy else TensorScreen(layout, trusts_spaces=True)
        limits = batch_limits(env, "gymnasium.make_vec(nanguard_env.register(env_id), 8)")
        self._guard = BatchGuard(env, options, spaces, screen, layout, known_restarts(env), limits)
        guarded = self._guard.check
        if guarded.observation_space is not env.single_observation_space:
            self.single_observation_space = guarded.observation_space
            self.observation_space = batch_space(guarded.observation_space, env.num_envs)
        if guarded.action_space is not env.single_action_space:
            self.single_action_space = guarded.action_space
            self.action_space = batch_space(guarded.action_space, env.num_envs)
        self._become_transparent()

    def reset(self, *, seed: Any = None, options: Any = None, **kwargs: object) -> Any:
        return self._checked_reset(self.env.reset, seed=seed, options=options, **kwargs)

    def step(self, actions: object, **kwargs: object) -> Any:
        guard = self._guard
        return guard.step(guard.call(self.env.step, guard.admit(actions), **kwargs))

    def render(self, *args: object, **kwargs: object) -> Any:
        return self.env.render(*args, **kwargs)

    # An AsyncVectorEnv has these too, and they must not lead round the guard.

    def reset_wait(self, *args: object, **kwargs: object) -> Any:
        return self._checked_reset(self.env.reset_wait, *args, **kwargs)

    def step_async(self, actions: object) -> None:
        self.env.step_async(self._guard.admit(actions))

    def step_wait(self, *args: object, **kwargs: object) -> Any:
        return self._guard.step(self._guard.call(self.env.step_wait, *args, **kwargs))

    def close(self, **kwargs: object) -> None:
        self._guard.close()
        super().close(**kwargs)

    def __del__(self) -> None:
        """Gymnasium's would close the env, which may go on unguarded, and closes itself."""

    def _checked_reset(self, reset: Callable[..., Any], *args: object, **kwargs: Any) -> Any:
        options, rows = kwargs.get("options") or {}, np.arange(self.num_envs)
        chosen = options.get("reset_mask", options.get("env_idx"))  # the second is ManiSkill's
        rows = rows if chosen is None else rows[on_host(chosen)]
        observations, infos = self._guard.call(reset, *args, **kwargs)
        return self._guard.reset(observations, infos, rows.ravel().tolist())
