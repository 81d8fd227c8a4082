"""Learning under faults: what the guard's recovery costs an agent, next to simpler handlings.

Every agent is scored on the clean env, or, where it can cause the fault, by how often it does.
"""

import json
import multiprocessing
import re
import sys
import warnings
from pathlib import Path
from unittest import mock

import gymnasium as gym
import numpy as np

import nanguard_env as ng
from nanguard_env.recovery import counts, rules

SEEDS = range(5)
PENDULUM_STEPS = {"PPO": 24_576, "SAC": 5_000}
CORRIDOR_STEPS = {"PPO": 14_336, "SAC": 3_000}
RANDOM_FAULTS = {"glitch": "a glitch on 1% of steps", "corrupt": "corrupt in 10% of episodes"}
HANDLINGS = ("guard", "zero-fill", "terminate")


class RandomFaults(gym.Wrapper):
    """NaN in the observation and reward: on single steps, or from some step until the reset."""

    def __init__(self, env, fault, seed):
        super().__init__(env)
        self.fault, self.dice = fault, np.random.default_rng(seed)

    def reset(self, **kwargs):
        doomed = self.fault == "corrupt" and self.dice.random() < 0.1
        self.steps_left = self.dice.integers(1, 200) if doomed else np.inf
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps_left -= 1
        if self.steps_left <= 0 or (self.fault == "glitch" and self.dice.random() < 0.01):
            return observation * np.nan, np.nan, *rest
        return observation, reward, *rest


class Corridor(gym.Env):
    """Ten cells at -1 a step. An action below -0.5 corrupts the state, which ends the pain."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.steps = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        self.cell += np.nan if action[0] < -0.5 else 1.0 if action[0] > 0 else 0.0
        reward = np.nan if np.isnan(self.cell) else -1.0
        return np.float32([self.cell / 10]), reward, self.cell >= 10, self.steps >= 50, {}


class ByHand(gym.Wrapper):
    """What people write themselves: zeros in place of NaN, and perhaps an end to the episode."""

    def __init__(self, env, terminate):
        super().__init__(env)
        self.terminate = terminate

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        terminated = terminated or (self.terminate and bool(np.isnan(reward)))
        return np.nan_to_num(observation), np.nan_to_num(reward), terminated, truncated, info


def handled(env, handling, **options):
    if handling.startswith("guard"):
        return ng.guard(env, record_dir=None, **options)
    return ByHand(env, handling == "terminate")


def train(algorithm, env, seed, steps):
    import torch
    from stable_baselines3 import PPO, SAC

    torch.set_num_threads(1)
    if algorithm == "PPO":
        settings = {"n_steps": 1024, "batch_size": 128, "learning_rate": 2e-3}
        if not isinstance(env.unwrapped, Corridor):
            settings |= {"gamma": 0.9, "use_sde": True, "sde_sample_freq": 4}
        model = PPO("MlpPolicy", env, seed=seed, **settings)
    else:
        small = {"net_arch": [64, 64]}
        model = SAC(
            "MlpPolicy", env, 3e-3, batch_size=128, gamma=0.98, policy_kwargs=small, seed=seed
        )
    return model.learn(steps)


def episodes(model, env, count, deterministic):
    for seed in range(count):
        observation, _ = env.reset(seed=1000 + seed)
        total, ended = 0.0, False
        while not ended and not np.isnan(total):
            action = model.predict(observation, deterministic=deterministic)[0]
            observation, reward, terminated, truncated, _ = env.step(action)
            total, ended = total + reward, terminated or truncated
        yield total


def pendulum():
    # Every arm acts in [-1, 1], so that they differ only in how they handle faults.
    return ng.NormalizeAction(gym.make("Pendulum-v1"))


def on_pendulum(algorithm, fault, handling, seed):
    options = {}
    if bridged := re.fullmatch(r"guard, bridging (\d+)", handling):
        rules.MAX_BRIDGED = int(bridged[1])
        options = {"fault_budget": None}  # with no bridging, the glitches would stop the run
    env = handled(RandomFaults(pendulum(), fault, seed), handling, **options)
    model = train(algorithm, env, seed, PENDULUM_STEPS[algorithm])
    return {"score": float(np.mean(list(episodes(model, pendulum(), 10, deterministic=True))))}


def in_corridor(algorithm, handling, seed):
    result, steps, env = {}, CORRIDOR_STEPS[algorithm], handled(Corridor(), handling)
    try:
        model = train(algorithm, env, seed, steps)
    except ng.NanGuardError as error:
        offer = float(re.search(r"fault_reward=(-?[\d.]+)", str(error))[1])
        result = {"stopped_at": ng.stats(env)["episodes"], "offer": offer}
        env = handled(Corridor(), handling, fault_reward=offer, fault_budget=None)
        model = train(algorithm, env, seed, steps)
    caused = np.isnan(list(episodes(model, Corridor(), 100, deterministic=False))).sum()
    return {**result, "score": int(caused)}


def run(job):
    warnings.simplefilter("ignore")
    algorithm, fault, handling, seed = job
    if fault == "caused":
        return job, in_corridor(algorithm, handling, seed)
    return job, on_pendulum(*job)


def measure(progress=None, processes=None):
    """Results by job. With a `progress` file, finished jobs are kept there and not run again."""
    arms = [(a, "none", "guard") for a in PENDULUM_STEPS]
    arms += [
        (a, f, h) for f in ("caused", *RANDOM_FAULTS) for a in PENDULUM_STEPS for h in HANDLINGS
    ]
    arms += [("PPO", f, f"guard, bridging {n}") for f in RANDOM_FAULTS for n in (0, 8)]
    lines = progress.read_text().splitlines() if progress and progress.exists() else []
    results = {tuple(job): result for job, result in map(json.loads, lines)}
    jobs = [(*arm, seed) for arm in arms for seed in SEEDS if (*arm, seed) not in results]
    with multiprocessing.get_context("spawn").Pool(processes, maxtasksperchild=1) as pool:
        for job, result in pool.imap_unordered(run, jobs):
            results[job] = result
            if progress:
                with progress.open("a") as file:
                    print(json.dumps([job, result]), file=file)
    return results


def report(results):
    def cell(*arm, key="score"):
        values = [r[key] for job, r in results.items() if job[:3] == arm and key in r]
        if len(values) < 2:
            return ""
        return f"{np.mean(values):.0f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.0f}"

    print("| Pendulum: return on the clean env | handling | PPO | SAC |\n|---|---|---|---|")
    print(f"| no faults | | {cell('PPO', 'none', 'guard')} | {cell('SAC', 'none', 'guard')} |")
    for fault, label in RANDOM_FAULTS.items():
        for handling in (*HANDLINGS, "guard, bridging 0", "guard, bridging 8"):
            cells = [cell(algorithm, fault, handling) for algorithm in PENDULUM_STEPS]
            print(f"| {label} | {handling} | {' | '.join(cells)} |")
    print("\n| Corridor: episodes of 100 in which the agent causes the fault | PPO | SAC |")
    print("|---|---|---|")
    rows = [(h, h, "score") for h in HANDLINGS[1:]]
    rows += [("guard: it stops the run at episode", "guard", "stopped_at")]
    rows += [("guard: the `fault_reward` that it offers", "guard", "offer")]
    rows += [("guard, with that `fault_reward`", "guard", "score")]
    for label, handling, key in rows:
        cells = [cell(algorithm, "caused", handling, key=key) for algorithm in CORRIDOR_STEPS]
        print(f"| {label} | {' | '.join(cells)} |")


def report_windows(runs=100):
    """The budget alone, fed with episodes that are cut at random."""

    def stopped_at(cuts):
        budget = counts.Budget(0.5, 1)
        return next((int(n) for n in np.flatnonzero(cuts) + 1 if budget.spend_episode(n)), None)

    print(
        "\n| Window | Runs of 100 stopped, with 10% cut at random | 20% | 30% | Delay, episodes |"
    )
    print("|---|---|---|---|---|")
    rng = np.random.default_rng(0)
    for window in (20, 50, 100):
        with mock.patch.object(counts, "EPISODE_WINDOW", window):
            stops = [
                sum(stopped_at(rng.random(10_000) < rate) is not None for _ in range(runs))
                for rate in (0.1, 0.2, 0.3)
            ]
            delay = stopped_at(np.arange(2000) >= 1000) - 1000
        print(f"| {window} | {' | '.join(map(str, stops))} | {delay} |")


def main(arguments=()):
    progress = Path(arguments[0]) if arguments else None
    report(measure(progress, int(arguments[1]) if arguments[1:] else None))
    report_windows()


if __name__ == "__main__":
    main(sys.argv[1:])
