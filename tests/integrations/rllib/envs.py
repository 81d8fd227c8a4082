import os

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from ...helpers import FREE, NAN, Scripted, bad
from ...multi_agent_envs import Members


class Team(Members, MultiAgentEnv):
    def __init__(self, script=None, **settings):
        super().__init__(script, **settings)
        self.observation_spaces = {a: one.observation_space for a, one in self.members.items()}
        self.action_spaces = {a: one.action_space for a, one in self.members.items()}

    def reset(self, *, seed=None, options=None):
        return self.reset_members(seed)

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = self.step_members(actions)
        truncations["__all__"] = not self.agents
        return observations, rewards, {**terminations, "__all__": False}, truncations, infos


class MaskedTeam(MultiAgentEnv):
    """Agent "b" has the faults named in config["faults"], in turn, one every third episode."""

    space = Dict(action_mask=Box(0, 1, (3,)), observations=FREE)

    def __init__(self, config):
        super().__init__()
        self.faults, self.episode = config["faults"], 0
        self.agents, self.possible_agents = ["a", "b"], ["a", "b"]
        self.observation_spaces = dict.fromkeys("ab", self.space)
        self.action_spaces = dict.fromkeys("ab", Discrete(3))
        self.illegal_moves = 0

    def reset(self, *, seed=None, options=None):
        self.t, self.episode = 0, self.episode + 1
        return self.observe(None), {}

    def step(self, actions):
        self.t += 1
        self.illegal_moves += not self.mask[actions["b"]]
        due = self.t == 4 and self.episode % 3 == 0
        fault = self.faults[self.episode // 3 % len(self.faults)] if due else None
        rewards = {"a": 1.0, "b": NAN if fault == "reward" else 1.0}
        return self.observe(fault), rewards, {"__all__": self.t >= 8}, {"__all__": False}, {}

    def observe(self, fault):
        good = {"action_mask": np.ones(3, np.float32), "observations": np.ones(3, np.float32)}
        self.mask = good["action_mask"] * (fault != "mask")
        values = good["observations"] * (NAN if fault == "observation" else 1)
        return {"a": good, "b": {"action_mask": self.mask, "observations": values}}


class MaskedModule(TorchRLModule, ValueFunctionAPI):
    """Adds the logarithm of the mask to its logits, clamped at model_config["floor"]."""

    def setup(self):
        self.logits, self.value = torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)

    def _forward(self, batch, **kwargs):
        mask = batch["obs"]["action_mask"].log().clamp(min=self.model_config["floor"])
        return {"action_dist_inputs": self.logits(batch["obs"]["observations"]) + mask}

    def compute_values(self, batch, embeddings=None):
        return self.value(batch["obs"]["observations"]).squeeze(-1)


class Glitchy(Scripted):
    """NaN at step 3. With config["home"], a runner works in a folder of its own."""

    def __init__(self, config):
        super().__init__({3: bad()})
        if "home" in config and getattr(config, "worker_index", 0):
            os.chdir(config["home"])


class CutAtTimes(Scripted):
    """The guard must cut every third episode. A clean one returns -5.5."""

    def __init__(self, config):
        super().__init__({t: {"reward": NAN, "in_episodes": range(1, 999, 3)} for t in (1, 2, 3)})
