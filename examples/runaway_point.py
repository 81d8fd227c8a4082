"""An env with unbounded actions and observations, which the other examples train on."""

import gymnasium as gym
import numpy as np


class RunawayPoint(gym.Env):
    """A point on a line adds its action to its position. Nothing stops it on the way down."""

    def __init__(self, config=None):
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset, self.streak = self.np_random.uniform(1, 5), 0
        return np.array([self.offset]), {}

    def step(self, action):
        self.offset += float(action[0])
        rewarded = self.offset < 0.5
        self.streak = self.streak + 1 if rewarded else 0
        terminated = self.offset > 10 or self.streak >= 30
        return np.array([self.offset]), 5.0 if rewarded else -0.1, terminated, False, {}
