from typing import Any

import gymnasium as gym

from ..errors import warn
from ..faults import advice
from ..faults.options import Options
from ..spaces.actions import action_map
from ..spaces.bounds import finite_action_space
from ..spaces.fields import field_names, require_known_fields
from .base import ActionLayer, true_action_space


class ClampAction(ActionLayer):
    """Gives every Box action finite bounds, and clips actions to them.

    >>> import gymnasium as gym
    >>> env = ClampAction(gym.make("Pendulum-v1"))
    >>> env.action([5.0])
    array([2.], dtype=float32)
    """

    def __init__(self, env: gym.Env, *, action_bounds: Any = "auto") -> None:
        options = Options(action_bounds=action_bounds)
        super().__init__(env, options.pick("action_bounds"))
        declared = true_action_space(env)
        require_known_fields("action_bounds", action_bounds, field_names(declared, "action"))
        space, chosen = finite_action_space(declared, options.action_bounds)
        if chosen:
            warn(advice.invented_bounds(chosen))
        self._present(space, action_map(space, normalize=False))
