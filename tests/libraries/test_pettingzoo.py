"""The private names of an AECEnv, which adapters/pettingzoo.py alone uses."""

from pettingzoo import AECEnv


class Ended(AECEnv):
    def __init__(self):
        self.agents, self.agent_selection = ["a", "b"], "a"
        self.terminations = dict.fromkeys(self.agents, False)
        self.truncations = dict.fromkeys(self.agents, True)
        self.rewards, self.infos = {"a": 0, "b": 0}, {"a": {}, "b": {}}
        self._cumulative_rewards = {"a": 3, "b": 4}


def test_last_returns_the_cumulative_reward():
    assert Ended().last(observe=False)[1] == 3


def test_a_dead_step_removes_the_agent_and_goes_on_to_the_next():
    env = Ended()
    env._was_dead_step(None)
    assert (env.agents, env.agent_selection, env._skip_agent_selection) == (["b"], "b", "a")
