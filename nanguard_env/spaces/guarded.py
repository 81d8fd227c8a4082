"""The spaces that a guard presents in place of an env's own, and the maps between the two."""

from gymnasium import Space

from ..options import Options
from .actions import action_map, unit_action_space
from .bounds import ObservationClip, finite_action_space, finite_observation_space


class GuardedSpaces:
    """All that the action and observation wrappers do, for an env that cannot take them."""

    def __init__(self, observation: Space, action: Space, options: Options) -> None:
        normalize, limit = options.normalize_actions, options.max_magnitude
        self.env_action, self.invented_bounds = finite_action_space(action, options.action_bounds)
        self.action = unit_action_space(self.env_action) if normalize else self.env_action
        self.to_env = action_map(self.env_action, normalize)
        self.observation = finite_observation_space(observation, options.observation_bounds, limit)
        self.clip = ObservationClip(observation, self.observation, limit)
