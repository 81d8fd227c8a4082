"""Small batches in torch, each with the interface and the habits of one kind of simulator."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector.utils import batch_space

FREE = Box(-np.inf, np.inf, (2,), np.float32)


class Points:
    """Point masses that hand out their own buffers. `faults[call]` is a row that turns NaN."""

    max_episode_length, device, cfg = 20, "cpu", {}

    def __init__(self, faults=None, size=4, dtype=torch.float32):
        self.faults, self.num_envs, self.calls = faults or {}, size, 0
        self.x = torch.ones(size, 2, dtype=dtype)
        self.episode_length_buf = torch.zeros(size, dtype=torch.long)
        self.extras = {}

    def restart(self, rows):
        self.x[rows], self.episode_length_buf[rows] = 1.0, 0

    def time_outs(self):
        return self.episode_length_buf >= self.max_episode_length

    def pay(self):
        return -self.x.square().sum(1)

    def advance(self, actions):
        self.received, self.calls = actions, self.calls + 1
        self.episode_length_buf += 1
        self.x += actions.detach() / 64
        if self.calls in self.faults:
            self.x[self.faults[self.calls], 1] = torch.nan
        self.last, reward, truncated = self.x.clone(), self.pay(), self.time_outs()
        self.restart(truncated)
        return reward, torch.zeros_like(truncated), truncated


class Direct(Points, gym.Env):
    """As Isaac Lab's direct envs, whose reset takes no rows."""

    is_vector_env = True
    single_observation_space, single_action_space = Dict(policy=FREE), FREE

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.observation_space = self.action_space = batch_space(FREE, self.num_envs)

    def observe(self):
        return {"policy": self.x}

    def reset(self, seed=None, options=None):
        self.restart(slice(None))
        return self.observe(), self.extras

    def step(self, actions):
        outcome = self.advance(actions)
        return self.observe(), *outcome, self.extras


class Managed(Direct):
    """As its manager-based envs."""

    def reset(self, seed=None, env_ids=None, options=None):
        self.restart(slice(None) if env_ids is None else env_ids)
        return self.observe(), self.extras


def staggered(kind):
    """With its first row a step ahead after a reset, which shows that rows may end alone."""

    class Staggered(kind):
        def reset(self, *args, **kwargs):
            result = super().reset(*args, **kwargs)
            self.episode_length_buf[0] = 1
            return result

    return Staggered


class Rsl(Points):
    """As rsl_rl's, with no spaces and no reset."""

    num_actions = 2

    def get_observations(self):
        return {"policy": self.x}

    def step(self, actions):
        reward, _, self.extras["time_outs"] = self.advance(actions)
        return self.get_observations(), reward, self.extras["time_outs"].long(), self.extras


class Vector(Points, gym.vector.VectorEnv):
    """As ManiSkill's wrapper, which stacks the final observations of the whole batch."""

    single_observation_space, single_action_space = FREE, Box(-2, 2, (2,), np.float32)

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.observation_space = batch_space(FREE, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed=None, options=None):
        self.restart(slice(None))
        return self.x, {}

    def step(self, actions):
        reward, terminated, truncated = self.advance(actions)
        infos = {"final_observation": self.last, "_final_observation": truncated}
        return self.x, reward, terminated, truncated, infos if truncated.any() else {}
