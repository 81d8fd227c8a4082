"""What the five wrappers share."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from ..libraries.gymnasium import saved_arguments
from ..spaces import ActionMap
from ..stack import as_keywords, layers
from ..transparent import Transparent

_OUR_METHODS = "action", "observation"


class _Forwarded:
    """An attribute that the wrapper has only if the env does, however many wrappers lie between."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: gym.Wrapper | None, owner: type | None = None) -> Any:
        return self if wrapper is None else wrapper.env.get_wrapper_attr(self._name)


class GuardLayer(Transparent, gym.Wrapper, gym.utils.RecordConstructorArgs):
    """A wrapper that a spec can rebuild, and that shows the env's attributes."""

    # Trainers and checkers read these from the outermost layer.
    action_masks = _Forwarded()
    compute_reward = _Forwarded()
    compute_terminated = _Forwarded()
    compute_truncated = _Forwarded()
    _envs_own = {"action_masks", "compute_reward", "compute_terminated", "compute_truncated"}
    _envs_own |= {"metadata", *_OUR_METHODS}

    def __init__(self, env: gym.Env, options: dict[str, Any]) -> None:
        gym.utils.RecordConstructorArgs.__init__(self, **options)
        gym.Wrapper.__init__(self, env)
        if type(self).__module__.startswith(f"{__package__}."):  # a subclass has its own attributes
            self._become_transparent()

    # Gymnasium's wrappers refuse an env's own arguments, such as `reset(level=2)`.

    def reset(self, *args: object, seed: Any = None, options: Any = None, **keywords: Any) -> Any:
        """Reset the env."""
        named = as_keywords(self.env, "reset", args) if args else {}
        return self.env.reset(**{"seed": seed, "options": options, **named}, **keywords)

    def step(self, action: Any, *args: object, **keywords: Any) -> Any:
        """Step the env."""
        return self.env.step(action, *args, **keywords)

    def render(self, *args: object, **keywords: object) -> Any:
        """Render the env."""
        return self.env.render(*args, **keywords)

    def close(self, *args: object, **keywords: object) -> None:
        """Close the env."""
        self.env.close(*args, **keywords)

    @property
    def action(self) -> ActionMap:
        """The map from a policy's action to the env's. Without one, the env's own attribute."""
        return vars(self).get("_to_env") or self.__getattr__("action")

    def get_wrapper_attr(self, name: str) -> Any:
        """As Gymnasium's, but an env's own `action` or `observation` comes before our method."""
        if name in _OUR_METHODS and hasattr(self.unwrapped, name):
            return self.env.get_wrapper_attr(name)
        return super().get_wrapper_attr(name)

    def _pass_steps_to(self, beneath: Any, own: type) -> None:
        """Spare each step a call. A subclass keeps it, as it may do something there."""
        if type(self) is own:
            self.step = beneath.step  # type: ignore[method-assign]

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        spec = super().spec
        if spec is not None:
            spec.vector_entry_point = None  # `make_vec` would pick it, and it takes no wrappers
        return spec


def our_wrappers(env: object) -> dict[type, dict[str, Any]]:
    """Those in a stack, with their arguments, which Gymnasium keeps for the spec."""
    return {type(w): saved_arguments(w) for w in layers(env) if isinstance(w, GuardLayer)}
