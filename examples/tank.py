"""An env with a bug to find: `nanguard check examples/tank.py:Tank`."""

import gymnasium as gym
import numpy as np


class Tank(gym.Env):
    """Pump water into a leaking tank, to hold its level at 5."""

    action_space = gym.spaces.Box(0, 2, (1,), np.float32)
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.steps = self.np_random.uniform(2, 8), 0
        return self.observe(), {}

    def step(self, action):
        self.level += 0.1 * (float(action[0]) - 0.3 * self.outflow) - 0.03
        self.steps += 1
        return self.observe(), -abs(self.level - 5), False, self.steps == 200, {}

    def observe(self):
        self.outflow = np.sqrt(2 * 9.81 * self.level)
        return np.array([self.level, self.outflow])
