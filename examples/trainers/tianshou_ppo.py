"""Tianshou's PPO on guarded sub-envs."""

import gymnasium as gym
import torch
from tianshou.algorithm import PPO
from tianshou.algorithm.modelfree.reinforce import ProbabilisticActorPolicy
from tianshou.algorithm.optim import AdamOptimizerFactory
from tianshou.data import Collector, VectorReplayBuffer
from tianshou.env import DummyVectorEnv
from tianshou.trainer import OnPolicyTrainerParams
from tianshou.utils.net.common import Net
from tianshou.utils.net.continuous import ContinuousActorProbabilistic, ContinuousCritic

import nanguard_env as ng


def train(envs):
    torch.manual_seed(0)
    seen, acted = envs.observation_space[0], envs.action_space[0]
    actor = ContinuousActorProbabilistic(
        preprocess_net=Net(state_shape=seen.shape, hidden_sizes=[32]), action_shape=acted.shape
    )
    critic = ContinuousCritic(preprocess_net=Net(state_shape=seen.shape, hidden_sizes=[32]))
    policy = ProbabilisticActorPolicy(
        actor=actor,
        dist_fn=lambda out: torch.distributions.Independent(torch.distributions.Normal(*out), 1),
        action_space=acted,
    )
    algorithm = PPO(policy=policy, critic=critic, optim=AdamOptimizerFactory(lr=3e-4))
    collector = Collector(algorithm, envs, VectorReplayBuffer(256, len(envs)))
    sizes = {"max_epochs": 1, "epoch_num_steps": 1024, "collection_step_num_env_steps": 256}
    algorithm.run_training(OnPolicyTrainerParams(training_collector=collector, **sizes))
    return algorithm


if __name__ == "__main__":
    train(DummyVectorEnv([lambda: ng.guard(gym.make("Pendulum-v1"))] * 2))
