from typing import Any

import gymnasium as gym
import numpy as np


class Docking(gym.Env):
    """A robot in a walled room must come to rest on the charger in its corner."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (3,), np.float32)
    action_space = gym.spaces.Box(-0.5, 0.5, (2,), np.float32)
    charger = np.array([5.0, 5.0])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> Any:
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(0, 4, 2), 0
        return self._observe(), {}

    def step(self, action: np.ndarray) -> Any:
        self.position = np.clip(self.position + action, 0, 5)
        self.steps += 1
        observation = self._observe()
        return observation, -float(observation[2]), False, self.steps >= 60, {}

    def _observe(self) -> np.ndarray:
        offset = self.charger - self.position
        distance = np.linalg.norm(offset)
        heading = offset / distance
        return np.array([*heading, distance], np.float32)


class MendedDocking(Docking):
    """On the charger it has no heading."""

    def _observe(self) -> np.ndarray:
        offset = self.charger - self.position
        distance = np.linalg.norm(offset)
        heading = offset / distance if distance else offset
        return np.array([*heading, distance], np.float32)
