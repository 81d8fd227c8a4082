"""What the five wrappers share."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec


class _Forwarded:
    """An attribute of the env that exists on the wrapper only if it does on the env.

    `__getattr__` would do the same, but slows every other attribute of the wrapper.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: Any, owner: type | None = None) -> Any:
        return self if wrapper is None else wrapper.env.get_wrapper_attr(self._name)


class GuardLayer(gym.Wrapper, gym.utils.RecordConstructorArgs):
    # Trainers and checkers read these from the outermost layer.
    action_masks = _Forwarded()
    compute_reward = _Forwarded()
    compute_terminated = _Forwarded()
    compute_truncated = _Forwarded()

    def __init__(self, env: gym.Env, options: dict[str, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, **options)
        gym.Wrapper.__init__(self, env)

    def _pass_steps_through(self, own: type) -> None:
        """Spare each step a call. A subclass keeps it, as it may do something there."""
        if type(self) is own:
            self.step = self.env.step  # type: ignore[method-assign]

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        spec = super().spec
        if spec is not None:
            spec.vector_entry_point = None  # `make_vec` would pick it, and it takes no wrappers
        return spec


def true_action_space(env: gym.Env) -> gym.Space:
    """The env's action space, looking through ClipAction, which advertises infinite bounds."""
    layer = env
    while isinstance(layer, gym.Wrapper) and (
        isinstance(layer, gym.wrappers.ClipAction) or layer.action_space is layer.env.action_space
    ):
        layer = layer.env
    return layer.action_space


class ActionLayer(GuardLayer, gym.ActionWrapper):
    def _present(self, space: gym.Space, convert: Any) -> None:
        self.action_space = space
        self._convert = convert or _unchanged

    def action(self, action: Any) -> Any:
        """The action that the env receives for this one."""
        return self._convert(action)

    def step(self, action: Any) -> Any:
        return self.env.step(self._convert(action))


def _unchanged(action: Any) -> Any:
    return action
