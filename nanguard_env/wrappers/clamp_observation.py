from typing import Any

import gymnasium as gym

from ..faults.options import Options
from ..spaces.bounds import MAX_MAGNITUDE, ObservationClip, finite_observation_space
from .base import GuardLayer
from .check_finite import CheckFinite
from .record_incidents import RecordIncidents


class ClampObservation(GuardLayer, gym.ObservationWrapper):
    """Gives every unbounded float observation finite bounds, and clips to those.

    >>> import gymnasium as gym
    >>> env = ClampObservation(gym.make("CartPole-v1"), observation_bounds=(-10, 10))
    >>> float(env.observation_space.high[1])
    10.0
    """

    def __init__(
        self, env: gym.Env, *, observation_bounds: Any = "auto", max_magnitude: Any = MAX_MAGNITUDE
    ) -> None:
        options = Options(observation_bounds=observation_bounds, max_magnitude=max_magnitude)
        options.require_known_fields([env.observation_space], [env.action_space])
        super().__init__(env, options.pick("observation_bounds", "max_magnitude"))
        declared = env.observation_space
        self.observation_space = finite_observation_space(
            declared, options.observation_bounds, options.max_magnitude
        )
        check = env.env if isinstance(env, RecordIncidents) else env
        checked = check._referee.options.max_magnitude if isinstance(check, CheckFinite) else None
        self._clip = ObservationClip(declared, self.observation_space, checked)
        if not self._clip.plan:
            self._pass_steps_through(ClampObservation)

    def observation(self, observation: Any) -> Any:
        return self._clip(observation)
