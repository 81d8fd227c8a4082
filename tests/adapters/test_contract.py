import gymnasium as gym
import numpy as np

import nanguard_env as ng

from ..contract import ByAgentContract, Contract
from ..helpers import Scripted
from ..multi_agent_envs import Pair, TurnTaking


class TestSingleEnv(Contract):
    make = staticmethod(Scripted)

    def member(self, env):
        return env

    def step(self, env, action):
        observation, reward, terminated, truncated, info = env.step(action)
        return observation, reward, terminated or truncated, info.get("nanguard")


class TestVectorEnv(Contract):
    can_cut = False
    who = (None, 1)

    def make(self, script=None, **settings):
        makers = [lambda: Scripted(**settings), lambda: Scripted(script, **settings)]
        return gym.vector.SyncVectorEnv(makers)

    def member(self, env):
        return env.envs[1]

    def step(self, env, action):
        actions = np.stack([np.zeros_like(action), action])
        observations, rewards, terminated, truncated, infos = env.step(actions)
        note = infos.get("nanguard")
        note = note and {key: values[1] for key, values in note.items()}
        return observations[1], rewards[1], terminated[1] or truncated[1], note


class TestParallelEnv(ByAgentContract):
    make = staticmethod(Pair)


class TestAECEnv(ByAgentContract):
    make = staticmethod(TurnTaking)

    def step(self, env, action):
        notes = []
        for move in (action, 0):
            if env.agent_selection == "a" and (env.truncations["a"] or env.terminations["a"]):
                break
            env.step(move)
            notes.append(env.infos["b"].get("nanguard"))
            if env.truncations["b"] and ng.stats(env)["cut"]:
                break
        ended = env.terminations["b"] or env.truncations["b"]
        return (
            env.observe("b"),
            env._cumulative_rewards["b"],
            ended,
            next(filter(None, notes), None),
        )
