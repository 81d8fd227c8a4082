"""The spaces that a guard presents in place of an env's own, and the maps between the two."""

from gymnasium import Space

from ..faults.options import Options
from ..spaces.actions import unit_action_space
from ..spaces.bounds import ObservationClip, finite_action_space, finite_observation_space


class Presentation:
    def __init__(self, observation_space: Space, action_space: Space, options: Options) -> None:
        self.env_action_space, self.invented_bounds = finite_action_space(
            action_space, options.action_bounds
        )
        self.action_space = self.env_action_space
        if options.normalize_actions:
            self.action_space = unit_action_space(self.env_action_space)
        self.observation_space = finite_observation_space(
            observation_space, options.observation_bounds, options.max_magnitude
        )
        self.clip = ObservationClip(
            observation_space, self.observation_space, options.max_magnitude
        )
