"""The line in the run itself, beside NumPy's own warning and torch's anomaly mode."""

import contextlib
import time
import warnings
from collections import Counter

import gymnasium as gym
import numpy as np
import pandas as pd
import torch

import nanguard_env as ng
from nanguard_env.core.guard import guard_of
from nanguard_env.origin import schedule
from nanguard_env.patches import replaced
from tests.buggy_envs import BUGGY, Small, floats, origin_line
from tests.live_runs import EPISODES, episodes, heard_from, judge

ROUNDS, STEPS = 15, 20


class Learning(gym.Wrapper):
    """Takes the gradient of a loss at each step, as any learner would at some time."""

    def __init__(self, env):
        super().__init__(env)
        self.weight = torch.ones(1, requires_grad=True)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        parts = observation.values() if isinstance(observation, dict) else [observation]
        values = torch.as_tensor(np.concatenate([*parts, [reward]]).astype(np.float32))
        (self.weight * values).square().sum().backward()
        return observation, reward, *rest


def peers(env_class, strategy):
    """What NumPy's warnings and the anomaly mode's traceback say of the bare env."""
    line = origin_line(env_class)
    with warnings.catch_warnings(record=True) as caught, torch.autograd.set_detect_anomaly(True):
        warnings.simplefilter("always")
        with contextlib.suppress(Exception):
            episodes(
                Learning(env_class()), strategy, 10 * EPISODES if env_class.length < 200 else 5
            )
    places = {(one.filename, one.lineno) for one in caught if one.category is RuntimeWarning}
    is_right = [file.endswith("buggy_envs.py") and at == line for file, at in places]
    numpy = "silent" if not places else "line" if all(is_right) else "among others"
    tracebacks = [str(one.message) for one in caught if "Error detected in" in str(one.message)]
    has_line = any(f'buggy_envs.py", line {line},' in text for text in tracebacks)
    anomaly = "line" if has_line else "another line" if tracebacks else "silent"
    return numpy if any(is_right) or not places else "another line", anomaly


def count_lines():
    print("| bug | ours | NumPy's warning | anomaly mode |\n|---|---|---|---|")
    totals = [Counter(), Counter(), Counter()]
    for env_class in BUGGY.values():
        heard = heard_from(env_class)
        cells = [judge(env_class, heard.ours), *peers(env_class, heard.strategy)]
        for total, cell in zip(totals, cells, strict=True):
            total[cell] += 1
        print(f"| {env_class.__doc__.rstrip('.')} | {' | '.join(cells)} |", flush=True)
    sums = (", ".join(f"{count} {name}" for name, count in one.most_common()) for one in totals)
    print(f"| **of {len(BUGGY)}** | {' | '.join(sums)} |\n")


class Prices(Small):
    """A table of 100,000 rows with a gap that it never reaches."""

    def __init__(self):
        self.table = pd.DataFrame(np.ones((100_000, 4)), columns=["open", "high", "low", "close"])
        self.table.iloc[-1, 3] = np.nan

    def start(self):
        pass

    def act(self, action):
        return float(action[0] * (self.table["close"].iloc[self.t] - self.table.loc[0, "open"]))

    def observe(self):
        return floats(self.t, 0)


class Pendulums(gym.vector.VectorEnv):
    """4,096 rows in one array, or in one tensor."""

    metadata, num_envs = {"autoreset_mode": "SameStep"}, 4096
    single_observation_space, single_action_space = Small.observation_space, Small.action_space
    observation_space = gym.vector.utils.batch_space(single_observation_space, num_envs)
    action_space = gym.vector.utils.batch_space(single_action_space, num_envs)

    def __init__(self, library):
        self.library, self.angle = library, library.zeros(self.num_envs)

    def reset(self, *, seed=None, options=None):
        return self.library.stack([self.angle, self.angle], 1), {}

    def step(self, actions):
        xp = self.library
        self.angle = self.angle + 0.05 * (actions[:, 0] - xp.sin(self.angle))
        never = self.angle > 1e3
        return xp.stack([xp.cos(self.angle), self.angle], 1), -(self.angle**2), never, never, {}


def guarded(make, tries):
    """With `tries`, it has had one fault. Each arm gets a class of its own, and shares no trace."""
    env = make()
    base, step = env.unwrapped, env.unwrapped.step
    base.__class__ = type(type(base).__name__, (type(base),), {})
    env = ng.guard(env, fault_budget=None)
    action = getattr(base, "library", np).asarray(np.zeros(env.action_space.shape, np.float32))
    env.reset(seed=0)
    for _ in range(300):  # past the steps in which the guard learns its scales
        env.step(action)

    def faulty(action):
        observation, reward, *rest = step(action)
        if not np.ndim(reward):
            return observation, np.nan, *rest
        reward[0] = np.nan
        return observation, reward, *rest

    if tries:
        with replaced(base, "step", faulty), replaced(schedule, "TRIES", tries):
            env.step(action)
    return env, action


def seconds_a_step(env, action):
    env.reset()
    began = time.perf_counter()
    for _ in range(STEPS):
        env.step(action)
    return (time.perf_counter() - began) / STEPS


def time_steps():
    envs = {
        "Pendulum": lambda: gym.make("Pendulum-v1"),
        "HalfCheetah": lambda: gym.make("HalfCheetah-v5"),
        "a DataFrame of 100,000 rows": Prices,
        "4,096 rows in NumPy": lambda: Pendulums(np),
        "4,096 rows in torch": lambda: Pendulums(torch),
    }
    print(
        "| env | healthy step, µs | listened, as a ratio | traced, as a ratio |\n|---|---|---|---|"
    )
    for name, make in envs.items():
        arms = [guarded(make, tries) for tries in (None, [(0.0, 0)], [(1e9, 10**9)])]
        rounds = [[seconds_a_step(*arm) for arm in arms] for _ in range(ROUNDS)]
        assert [guard_of(env).trace.is_on for env, _ in arms] == [False, True, True]
        healthy, listened, traced = np.min(rounds, axis=0)
        ratios = f"{listened / healthy:.2f} | {traced / healthy:.0f}"
        print(f"| {name} | {healthy * 1e6:.0f} | {ratios} |", flush=True)


def main():
    torch.set_num_threads(1)
    count_lines()
    time_steps()
