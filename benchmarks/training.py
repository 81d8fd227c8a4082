"""Time added to real training, as a ratio to the same training bare.

Each arm runs the same seeded work. They take turns, and the ratio is the median of the rounds'.
"""

import copy
import time

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO, SAC

import nanguard_env as ng
from nanguard_env.integrations.rllib import guard_config
from nanguard_env.integrations.sb3 import NanGuardCallback
from nanguard_env.integrations.torch import guard_optimizer

from .overhead import Discrete, IdleMasked, free

SECONDS = 30


def ratio(make):
    """The median ratio, and its standard error."""
    runs, ratios = [make(False), make(True)], []
    deadline = time.perf_counter() + SECONDS
    while time.perf_counter() < deadline:
        seconds = {}
        for guarded in (0, 1) if len(ratios) % 2 else (1, 0):
            start = time.perf_counter()
            runs[guarded]()
            seconds[guarded] = time.perf_counter() - start
        ratios.append(seconds[1] / seconds[0])
    spread = np.subtract(*np.percentile(ratios, [75, 25])) / 1.35
    return np.median(ratios), 1.25 * spread / np.sqrt(len(ratios))


def ppo_on_half_cheetah(guarded):
    env = gym.make("HalfCheetah-v5")
    model = PPO("MlpPolicy", ng.guard(env) if guarded else env, n_steps=64, seed=0)
    return lambda: model.learn(64, reset_num_timesteps=False)


def sb3_updates(algorithm):
    def make(guarded):
        env = IdleMasked(free(17), Discrete(10)) if algorithm is MaskablePPO else "HalfCheetah-v5"
        settings = {} if algorithm is SAC else {"n_steps": 64}
        model = algorithm("MlpPolicy", env, seed=0, **settings).learn(128)
        if guarded:
            callback = NanGuardCallback()
            callback.init_callback(model)
            callback.on_training_start({}, {})
        return (lambda: model.train(2, 256)) if algorithm is SAC else model.train

    return make


def rllib_ppo(guarded):
    config = PPOConfig().environment("HalfCheetah-v5").env_runners(num_env_runners=0)
    config = config.training(train_batch_size_per_learner=128, num_epochs=8).debugging(seed=0)
    algorithm = (guard_config(config) if guarded else config).build_algo()
    episodes = algorithm.env_runner.sample(num_timesteps=128)
    learners = algorithm.learner_group
    return lambda: learners.update(
        episodes=copy.deepcopy(episodes), num_epochs=8, minibatch_size=128
    )


def torch_loop(width, batch):
    def make(guarded):
        torch.manual_seed(0)
        layers = [torch.nn.Linear(17, width), torch.nn.Tanh(), torch.nn.Linear(width, width)]
        model = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(width, 6))
        optimizer = torch.optim.Adam(model.parameters())
        inputs, targets = torch.randn(batch, 17), torch.randn(batch, 6)
        if guarded:
            guard_optimizer(optimizer, model)

        def run():
            for _ in range(10):
                optimizer.zero_grad()
                (model(inputs) - targets).square().mean().backward()
                optimizer.step()

        return run

    return make


def main():
    torch.set_num_threads(1)
    print("| case | time added | target |\n|---|---|---|")
    for case, make, target in (
        ("env guard: SB3 PPO on HalfCheetah, end to end", ppo_on_half_cheetah, 2),
        ("learner guard, per update: SB3 PPO", sb3_updates(PPO), 2.5),
        ("SB3 SAC", sb3_updates(SAC), 3),
        ("MaskablePPO", sb3_updates(MaskablePPO), 3),
        ("RLlib PPO", rllib_ppo, 3),
        ("torch loop, 256x256 net, batch 256", torch_loop(256, 256), 3),
        ("torch loop, 64x64 net, batch 64", torch_loop(64, 64), 3),
    ):
        median, error = ratio(make)
        added = 100 * (median - 1)
        verdict = "" if added <= target else " (missed)"
        print(f"| {case} | {added:.1f}% ± {100 * error:.1f}{verdict} | {target}% |", flush=True)
