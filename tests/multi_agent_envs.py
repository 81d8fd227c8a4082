"""Multi-agent envs made of two Scripted ones. Agent "b" follows the script."""

from gymnasium.spaces import Discrete
from pettingzoo import AECEnv, ParallelEnv

from .helpers import Scripted


class Members:
    metadata = {"name": "members", "render_modes": []}
    render_mode = None

    def __init__(self, script=None, **settings):
        super().__init__()
        length = settings.get("length", 10)
        self.members = {
            "a": Scripted(action_space=Discrete(2), length=length),
            "b": Scripted(script, **settings),
        }
        self.possible_agents, self.agents = ["a", "b"], ["a", "b"]

    def reset_members(self, seed):
        self.agents = ["a", "b"]
        return by_column({a: member.reset(seed=seed) for a, member in self.members.items()})

    def step_members(self, actions):
        results = by_column({a: self.members[a].step(action) for a, action in actions.items()})
        self.agents = [a for a in self.agents if not (results[2].get(a) or results[3].get(a))]
        return results


class ZooMembers(Members):
    def observation_space(self, agent):
        return self.members[agent].observation_space

    def action_space(self, agent):
        return self.members[agent].action_space


class Pair(ZooMembers, ParallelEnv):
    def reset(self, seed=None, options=None):
        return self.reset_members(seed)

    def step(self, actions):
        return self.step_members(actions)


class TurnTaking(ZooMembers, AECEnv):
    """Each agent's move steps its own member, so "b" sees the result a turn later."""

    def reset(self, seed=None, options=None):
        self.observations, self.infos = self.reset_members(seed)
        self.terminations, self.truncations = (dict.fromkeys("ab", False) for _ in range(2))
        self.rewards, self._cumulative_rewards = (dict.fromkeys("ab", 0.0) for _ in range(2))
        self.agent_selection, self._skip_agent_selection = "b", None

    def observe(self, agent):
        return self.observations[agent]

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            self._was_dead_step(action)
            self.agent_selection = self.agents[0] if self.agents else agent
            return
        self._clear_rewards()
        self._cumulative_rewards[agent] = 0.0
        parts = self.observations, self.rewards, self.terminations, self.truncations, self.infos
        for part, value in zip(parts, self.members[agent].step(action), strict=True):
            part[agent] = value
        self._accumulate_rewards()
        self.agent_selection = next((a for a in self.agents if a != agent), agent)


def by_column(results):
    return tuple(
        dict(zip(results, part, strict=True)) for part in zip(*results.values(), strict=True)
    )
