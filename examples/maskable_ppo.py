"""MaskablePPO on an env that now and then leaves no legal move."""

import gymnasium as gym
import numpy as np
from sb3_contrib import MaskablePPO

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback


class Shelves(gym.Env):
    """Take ten items from three shelves. The bug: sometimes they hold fewer than ten."""

    observation_space = gym.spaces.Box(0, 8, (3,), np.float32)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock, self.taken = self.np_random.integers(1, 9, 3).astype(np.float32), 0
        return self.stock.copy(), {}

    def step(self, action):
        self.stock[action] -= 1
        self.taken += 1
        return self.stock.copy(), float(action), self.taken == 10, False, {}

    def action_masks(self):
        return self.stock > 0


def make_env():
    return ng.guard(Shelves())


if __name__ == "__main__":
    env = make_env()
    model = MaskablePPO("MlpPolicy", env, n_steps=512, seed=0)
    model.learn(1024, callback=NanGuardCallback())
    print(ng.stats(env))
