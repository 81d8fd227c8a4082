"""The wrapper that makes the bounds of actions finite."""

from typing import Any

import gymnasium as gym

from ..errors import warn
from ..options import ActionBounds, Options
from ..recovery import messages
from ..spaces import ActionMap, action_map, require_known_fields, unchanged
from ..spaces.bounds import finite_action_space
from ..stack import true_action_space
from .base import GuardLayer


class ClampAction(GuardLayer, gym.ActionWrapper):
    """Gives every Box action finite bounds, and clips actions to them.

    >>> import gymnasium as gym
    >>> env = ClampAction(gym.make("Pendulum-v1"))
    >>> env.action([5.0])
    array([2.], dtype=float32)
    """

    _to_env: ActionMap = staticmethod(unchanged)  # so that it stays on this layer

    def __init__(self, env: gym.Env, *, action_bounds: ActionBounds = "auto") -> None:
        options = Options(action_bounds=action_bounds)
        super().__init__(env, options.pick("action_bounds"))
        declared = true_action_space(env)
        require_known_fields(options, [], [declared])
        space, chosen = finite_action_space(declared, options)
        if chosen:
            warn(messages.INVENTED_BOUNDS.format(limits=chosen))
        self.action_space, self._to_env = space, action_map(space, normalize=False)

    def step(self, action: Any, *args: object, **keywords: Any) -> Any:
        """Step the env with the mapped action. A CheckFinite above it does that in its place."""
        return self.env.step(self.action(action), *args, **keywords)
