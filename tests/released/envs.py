"""The envs that the released files name. They must go on behaving exactly as they do."""

import random

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from pettingzoo import AECEnv, ParallelEnv

FREE = Box(-np.inf, np.inf, (2,), np.float32)


class Drain(gym.Env):
    """A level that sinks below 0 in its second episode, since reset does not refill it."""

    observation_space = FREE
    action_space = Box(np.float32([0.1, -3.3]), np.float32([0.7, 9.1]))
    level = 12.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        self.level -= 0.5 + float(action[0]) + self.noise() / 10
        return self.observe(), -float(action[1]), False, self.steps == 8, {}

    def noise(self):
        return self.np_random.random()

    def observe(self):
        return np.float32([np.sqrt(np.float64(self.level)), self.steps])


class GlobalDrain(Drain):
    def noise(self):
        return np.random.randint(4) / 8 + random.random() / 2


class NestedDrain(Drain):
    observation_space = Dict(gauge=FREE, parts=Tuple([Discrete(9), FREE]))

    def observe(self):
        return {"gauge": super().observe(), "parts": (self.steps, np.float32([1, 2]))}


class TwoDrains:
    metadata, possible_agents = {"name": "two_drains"}, ["full", "low"]

    def __init__(self):
        self.drains = {"full": Drain(), "low": Drain()}
        self.drains["low"].level = 3.0

    def observation_space(self, agent):
        return Drain.observation_space

    def action_space(self, agent):
        return Drain.action_space


class ParallelDrains(TwoDrains, ParallelEnv):
    def reset(self, seed=None, options=None):
        self.agents = list(self.drains)
        return by_column({agent: env.reset(seed=seed) for agent, env in self.drains.items()})

    def step(self, actions):
        return by_column({agent: self.drains[agent].step(actions[agent]) for agent in actions})


class TurnBasedDrains(TwoDrains, AECEnv):
    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection = list(self.drains), "full"
        self.infos = {agent: env.reset(seed=seed)[1] for agent, env in self.drains.items()}
        self.rewards, self._cumulative_rewards = (dict.fromkeys(self.agents, 0.0) for _ in "12")
        self.terminations, self.truncations = (dict.fromkeys(self.agents, False) for _ in "12")

    def observe(self, agent):
        return self.drains[agent].observe()

    def step(self, action):
        agent = self.agent_selection
        self._clear_rewards()
        self._cumulative_rewards[agent] = 0.0
        self.rewards[agent] = self.drains[agent].step(action)[1]
        self._accumulate_rewards()
        self.agent_selection = "low" if agent == "full" else "full"


def by_column(results):
    columns = zip(*results.values(), strict=True)
    return tuple(dict(zip(results, column, strict=True)) for column in columns)


class NamedDrain(Drain):
    """It has a fault only with the right text in its argument and its reset options."""

    def __init__(self, pace):
        self.pace = pace

    def reset(self, *, seed=None, options=None):
        self.level = 2.0 if (self.pace, options) == ("fast", {"valve": "open"}) else 1e9
        return super().reset(seed=seed)
