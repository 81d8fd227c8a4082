"""The guard's share of fast training, with many envs.

All are in CPU time, on one thread.
"""

import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback

from .overhead import Idle, free

TRIALS, ROUNDS = 5, 24
WARM_UP = 13  # rounds, in which each env has its first three episodes
ROUND_STEPS = 4096  # so that each round has its share of what a guard does only now and then


def sixteen(wrap):
    return DummyVecEnv([lambda: wrap(gym.make("HalfCheetah-v5"))] * 16)


def ppo_trial():
    """The share that the guards add, and the peers. Where an arm lies in memory sways one trial."""
    one = np.float32(1)
    rescaled = sixteen(lambda env: gym.wrappers.RescaleAction(env, -one, one))
    arms = [sixteen(lambda env: env), sixteen(ng.guard), VecCheckNan(rescaled, True)]
    models = [PPO("MlpPolicy", arm, n_steps=32, batch_size=512, n_epochs=4, seed=0) for arm in arms]
    times = np.zeros((WARM_UP + ROUNDS, len(arms)))
    for number, row in enumerate(times):
        for at in np.roll(range(len(arms)), number):
            start = time.thread_time()
            models[at].learn(ROUND_STEPS, reset_num_timesteps=False)
            row[at] = time.thread_time() - start
    return np.median(times[WARM_UP:, 1:] / times[WARM_UP:, :1], axis=0) - 1


class Timed(NanGuardCallback):
    spent = 0.0

    def timed(self, hook):
        start = time.thread_time()
        result = hook()
        self.spent += time.thread_time() - start
        return result

    def on_rollout_start(self):
        self.timed(super().on_rollout_start)

    def on_step(self):
        return self.timed(super().on_step)

    def on_rollout_end(self):
        self.timed(super().on_rollout_end)


def callback_share(wrap):
    """What it does between updates."""
    envs = DummyVecEnv([lambda: wrap(Idle(free(17), Box(-1, 1, (17,))))] * 32)
    model, callback = A2C("MlpPolicy", envs, seed=0), Timed()
    start = time.thread_time()
    model.learn(32 * 10_000, callback=callback)
    return callback.spent / (time.thread_time() - start)


def main():
    torch.set_num_threads(1)
    ours, theirs = np.array([ppo_trial() for _ in range(TRIALS)]).T
    ratio, error = np.mean(ours / theirs), np.std(ours / theirs, ddof=1) / np.sqrt(TRIALS)
    print("| case | figure | target |\n|---|---|---|")
    print(f"| PPO on 16 HalfCheetahs: a guard on each adds | {ours.mean():.1%} | |")
    print(f"| RescaleAction and VecCheckNan add | {theirs.mean():.1%} | |")
    print(f"| the ratio | {ratio:.2f} ± {error:.2f}{' (missed)' * int(ratio > 1.3)} | 1.3 |")
    for name, wrap in {"bare": lambda env: env, "guarded": ng.guard}.items():
        share = callback_share(wrap)
        title = f"the callback's share of A2C, on 32 {name} idle envs"
        print(f"| {title} | {share:.1%}{' (missed)' * (share > 0.03)} | 3% |")
