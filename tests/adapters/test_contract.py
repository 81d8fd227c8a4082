import gymnasium as gym
import numpy as np

import nanguard_env as ng

from ..contract import ByAgentContract, OneAgentContract, second_row
from ..helpers import Scripted
from ..multi_agent_envs import Pair, TurnTaking


class TestSingleEnv(OneAgentContract):
    make = staticmethod(Scripted)

    def over_guards(self, script, **options):
        return ng.CheckFinite(ng.guard(Scripted(script)), **options)

    def member(self, env):
        return env

    def step(self, env, action):
        observation, reward, terminated, truncated, info = env.step(action)
        return observation, reward, terminated or truncated, info.get("nanguard")


class TestVectorEnv(OneAgentContract):
    can_cut = sees_flags = False
    who = (None, 1)

    def make(self, script=None, **settings):
        makers = [lambda: Scripted(**settings), lambda: Scripted(script, **settings)]
        return gym.vector.SyncVectorEnv(makers)

    def over_guards(self, script, **options):
        makers = [Scripted, lambda: ng.guard(Scripted(script), observation_bounds="keep")]
        return ng.guard(gym.vector.SyncVectorEnv(makers), **options)

    def paying_in(self, env, dtype):
        return gym.wrappers.vector.TransformReward(env, lambda r: r.clip(0).astype(dtype))

    def member(self, env):
        return env.envs[1]

    def step(self, env, action):
        actions = np.stack([np.zeros_like(action), action])
        observations, rewards, terminated, truncated, infos = env.step(actions)
        note = infos.get("nanguard")
        note = note and {key: values[1] for key, values in note.items()}
        return second_row(observations), rewards[1], terminated[1] or truncated[1], note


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
