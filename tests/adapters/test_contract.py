import gymnasium as gym
import numpy as np

import nanguard_env as ng
from nanguard_env.core.guard import find_guard

from ..contract import ByAgentContract, OneAgentContract, second_row
from ..helpers import Scripted
from ..multi_agent_envs import Pair, TurnTaking

HAS_MODES = hasattr(gym.vector, "AutoresetMode")  # and reset_mask, which Gymnasium 1.0 lacks


class Unknown(gym.vector.VectorWrapper):
    """Nobody knows what it keeps about a row."""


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
    can_cut, is_batch, sees_flags = HAS_MODES, True, False
    mode = {}
    who = (None, 1)

    def make(self, script=None, **settings):
        makers = [lambda: Scripted(**settings), lambda: Scripted(script, **settings)]
        return gym.vector.SyncVectorEnv(makers, **self.mode)

    def over_guards(self, script, **options):
        makers = [Scripted, lambda: ng.guard(Scripted(script), observation_bounds="keep")]
        return ng.guard(gym.vector.SyncVectorEnv(makers, **self.mode), **options)

    def paying_in(self, env, dtype):
        return gym.wrappers.vector.TransformReward(env, lambda r: r.clip(0).astype(dtype))

    def member(self, env):
        return env.envs[1]

    def step(self, env, action):
        actions = np.stack([np.zeros_like(action), action])
        observations, rewards, terminated, truncated, infos = env.step(actions)
        note = infos.get("nanguard")
        note = note and {key: values[1] for key, values in note.items()}
        final = infos["final_obs"][1] if "final_obs" in infos else None
        observation = second_row(observations) if final is None else final
        return observation, rewards[1], terminated[1] or truncated[1], note


class TestSameStepVectorEnv(TestVectorEnv):
    mode = {"autoreset_mode": "SameStep"} if HAS_MODES else {}


class TestVectorEnvThatCannotRestart(TestVectorEnv):
    can_cut = False

    def guard(self, env, **options):
        return ng.guard(env if find_guard(env) else Unknown(env), **options)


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
