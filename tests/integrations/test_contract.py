import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

import nanguard_env as ng

from ..contract import ByAgentContract, OneAgentContract, second_row
from ..helpers import Scripted
from .rllib.envs import Team


class TestVecEnv(OneAgentContract):
    is_batch, sees_flags = True, False
    who = (None, 1)

    def make(self, script=None, **settings):
        return DummyVecEnv([lambda: Scripted(**settings), lambda: Scripted(script, **settings)])

    def over_guards(self, script, **options):
        return ng.guard(DummyVecEnv([Scripted, lambda: ng.guard(Scripted(script))]), **options)

    def paying_in(self, env, dtype):
        env.buf_rews, env.envs[0].script = env.buf_rews.astype(dtype), env.envs[1].script.copy()
        env.envs[0].script[2] = env.envs[0].script[1]
        return env

    def member(self, env):
        return env.envs[1]

    def step(self, env, action):
        observations, rewards, dones, infos = env.step(np.stack([np.zeros_like(action), action]))
        observation = infos[1].get("terminal_observation", second_row(observations))
        return observation, rewards[1], dones[1], infos[1].get("nanguard")


class TestMultiAgentEnv(ByAgentContract):
    make = staticmethod(Team)
