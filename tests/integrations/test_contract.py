import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from ..contract import ByAgentContract, Contract
from ..helpers import Scripted
from .rllib_envs import Team


class TestVecEnv(Contract):
    can_cut = False
    who = (None, 1)

    def make(self, script=None, **settings):
        return DummyVecEnv([lambda: Scripted(**settings), lambda: Scripted(script, **settings)])

    def member(self, env):
        return env.envs[1]

    def step(self, env, action):
        observations, rewards, dones, infos = env.step(np.stack([np.zeros_like(action), action]))
        observation = infos[1].get("terminal_observation", observations[1])
        return observation, rewards[1], dones[1], infos[1].get("nanguard")


class TestMultiAgentEnv(ByAgentContract):
    make = staticmethod(Team)
