import gymnasium as gym

from ..errors import warn
from ..options import ActionBounds, Options
from ..recovery import messages
from ..spaces import action_map, require_known_fields
from ..spaces.bounds import finite_action_space
from ..stack import true_action_space
from .base import ActionLayer


class ClampAction(ActionLayer):
    """Gives every Box action finite bounds, and clips actions to them.

    >>> import gymnasium as gym
    >>> env = ClampAction(gym.make("Pendulum-v1"))
    >>> env.action([5.0])
    array([2.], dtype=float32)
    """

    def __init__(self, env: gym.Env, *, action_bounds: ActionBounds = "auto") -> None:
        options = Options(action_bounds=action_bounds)
        super().__init__(env, options.pick("action_bounds"))
        declared = true_action_space(env)
        require_known_fields(options, [], [declared])
        space, chosen = finite_action_space(declared, options)
        if chosen:
            warn(messages.INVENTED_BOUNDS.format(limits=chosen))
        self.action_space, self._to_env = space, action_map(space, normalize=False)
