"""Healthy training, bare and guarded: the guard must say nothing, and change nothing."""

import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback

DISCRETE = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]
CONTINUOUS = ["Pendulum-v1", "MountainCarContinuous-v0"]
CONTINUOUS += ["HalfCheetah-v5", "Hopper-v5", "Ant-v5", "Humanoid-v5"]
RUNS = [
    (PPO, 10_240, DISCRETE + CONTINUOUS),
    (A2C, 10_000, DISCRETE + CONTINUOUS),
    (DQN, 20_000, DISCRETE),
    (SAC, 2_000, CONTINUOUS),
    (TD3, 2_000, CONTINUOUS),
]


def weights(algorithm, steps, env, callback=None):
    envs = DummyVecEnv([lambda: env])
    model = algorithm("MlpPolicy", VecNormalize(envs) if algorithm is PPO else envs, seed=0)
    return model.learn(steps, callback).policy.parameters_to_vector().tobytes()


def compare(algorithm, steps, name):
    """The guard's warnings and files, and whether the weights are those of the bare run."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ng.NanGuardWarning)
        env = ng.guard(name, normalize_actions=False, record_dir=folder)
        guarded = weights(algorithm, steps, env, NanGuardCallback(record_dir=folder))
        said = sum(one.category is ng.NanGuardWarning for one in caught)
        files = len(list(Path(folder).iterdir()))
    return said, files, guarded == weights(algorithm, steps, gym.make(name))


def main():
    torch.set_num_threads(1)
    print("| algorithm | steps | envs | warnings | files | bit-identical |")
    print("|---|---|---|---|---|---|")
    for algorithm, steps, names in RUNS:
        found = [compare(algorithm, steps, name) for name in names]
        totals = " | ".join(str(sum(column)) for column in zip(*found, strict=True))
        print(f"| {algorithm.__name__} | {steps:,} | {len(names)} | {totals} |", flush=True)
