"""The wrapper that makes the bounds of observations finite."""

from typing import Any

import gymnasium as gym

from ..core.guard import guard_of
from ..options import MAX_MAGNITUDE, Magnitude, ObservationBounds, Options
from ..spaces import require_known_fields
from ..spaces.bounds import ObservationClip, finite_observation_space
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

    _clip: ObservationClip = None  # type: ignore[assignment]  # so that it stays on this layer

    def __init__(
        self,
        env: gym.Env,
        *,
        observation_bounds: ObservationBounds = "auto",
        max_magnitude: Magnitude = MAX_MAGNITUDE,
    ) -> None:
        options = Options(observation_bounds=observation_bounds, max_magnitude=max_magnitude)
        require_known_fields(options, [env.observation_space], [env.action_space])
        super().__init__(env, options.pick("observation_bounds", "max_magnitude"))
        self.observation_space = finite_observation_space(env.observation_space, options)
        check = env.env if isinstance(env, RecordIncidents) else env
        checked = guard_of(check).options.max_magnitude if isinstance(check, CheckFinite) else None
        self._clip = ObservationClip(env.observation_space, self.observation_space, checked)
        if not self._clip.plan:
            self._pass_steps_to(env, ClampObservation)

    def reset(self, *args: object, seed: Any = None, options: Any = None, **keywords: Any) -> Any:
        """Reset the env, and clip its observation."""
        observation, info = super().reset(*args, seed=seed, options=options, **keywords)
        return self.observation(observation), info

    def step(self, action: Any, *args: object, **keywords: Any) -> Any:
        """Step the env, and clip its observation."""
        observation, reward, terminated, truncated, info = self.env.step(action, *args, **keywords)
        return self.observation(observation), reward, terminated, truncated, info

    def observation(self, observation: object) -> Any:
        """The observation, clipped to the bounds that this wrapper adds."""
        return self._clip(observation)
