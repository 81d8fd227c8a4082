"""TorchRL's QMIX on a guarded PettingZoo env."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import PettingZooWrapper
from torchrl.modules import EGreedyModule, MultiAgentMLP, QMixer, QValueModule
from torchrl.objectives import SoftUpdate
from torchrl.objectives.multiagent import QMixerLoss

import nanguard_env as ng


class Meeting(ParallelEnv):
    """Two agents on a line, paid for being close. Each sees the direction of the other."""

    metadata = {"name": "meeting"}
    possible_agents = ["agent_0", "agent_1"]
    state_space = Box(-np.inf, np.inf, (2,))
    seen, moves = Box(-1, 1, (1,)), Discrete(3)

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.moves

    def state(self):
        return self.places.copy()

    def reset(self, seed=None, options=None):
        self.agents, self.places, self.steps = self.possible_agents[:], np.float32([-1, 1]), 0
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        agents, self.steps = self.agents, self.steps + 1
        self.places += [int(actions[agent]) - 1 for agent in agents]
        reward, ended = -float(np.ptp(self.places)), self.steps == 10
        self.agents = [] if ended else agents
        shared = (dict.fromkeys(agents, value) for value in (reward, False, ended))
        return self.observe(), *shared, {agent: {} for agent in agents}

    def observe(self):
        gap = np.diff(self.places)
        direction = gap / np.abs(gap)  # the bug: NaN once they meet
        return {"agent_0": direction, "agent_1": -direction}


def train(parallel_env, rounds=10):
    torch.manual_seed(0)
    env = PettingZooWrapper(parallel_env, return_state=True)
    action, values, chosen = (("agent", key) for key in ("action", "values", "chosen"))
    network = MultiAgentMLP(1, 3, n_agents=2, centralized=False, share_params=True, num_cells=[16])
    q_net = TensorDictSequential(
        TensorDictModule(network, [("agent", "observation")], [values]),
        QValueModule("categorical", values, out_keys=[action, values, chosen]),
    )
    explore = EGreedyModule(env.full_action_spec, action_key=action)
    mixer = TensorDictModule(QMixer((2,), 8, 2, "cpu"), [chosen, "state"], ["chosen_action_value"])
    loss = QMixerLoss(q_net, mixer, action_space="categorical")
    loss.set_keys(action=action, action_value=values, local_value=chosen)
    target, optimizer = SoftUpdate(loss, eps=0.9), torch.optim.Adam(loss.parameters())
    for _ in range(rounds):
        with torch.no_grad():
            batch = env.rollout(50, TensorDictSequential(q_net, explore), break_when_any_done=False)
        batch["next", "reward"] = batch["next", "agent", "reward"].mean(-2)
        optimizer.zero_grad()
        loss(batch)["loss"].backward()
        optimizer.step()
        target.step()
    return q_net


if __name__ == "__main__":
    train(ng.guard(Meeting()))
