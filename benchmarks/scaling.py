"""Ten times the steps, or the faults.

Each env is run to its count under tracemalloc. Then the two take turns at further timed episodes.
"""

import functools
import tracemalloc
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

import nanguard_env as ng

from .overhead import Idle, best_times, free

ACTION = np.zeros(6, np.float32)


class Glitching(Idle):
    """Two steps in three are faulty, which is the most that is bridged."""

    def step(self, action):
        observation, *rest = super().step(action)
        return observation * np.nan if self.steps % 3 else observation, *rest


def episode(env):
    env.reset()
    for _ in range(1000):
        env.step(ACTION)


def aged(kind, unit, count):
    """The env, the most memory it took, and the sizes of its files."""
    folder = Path(f"{count}_{unit}")
    env = ng.guard(kind(free(17), Box(-1, 1, (6,))), record_dir=folder, fault_budget=None)
    tracemalloc.start()
    while ng.stats(env)[unit] < count:
        episode(env)
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return env, memory, [path.stat().st_size for path in folder.glob("*.npz")]


def main():
    print("| after | time a step, as a ratio | peak memory, MB | files | disk, kB |")
    print("|---|---|---|---|---|")
    for kind, unit, least in ((Idle, "steps", 10**6), (Glitching, "faults", 10**5)):
        runs = {count: aged(kind, unit, count) for count in (least, 10 * least)}
        times = best_times({n: functools.partial(episode, run[0]) for n, run in runs.items()}, 60)
        for count, (_, memory, sizes) in runs.items():
            cells = f"{times[count] / times[least]:.2f} | {memory / 1e6:.1f} | {len(sizes)}"
            print(f"| {count:,} {unit} | {cells} | {sum(sizes) / 1e3:.0f} |", flush=True)
