"""Ten times the steps, or the faults."""

import multiprocessing
import shutil
import time
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box

import nanguard_env as ng

from .overhead import Idle, free

ACTION = np.zeros(6, np.float32)


class Glitching(Idle):
    def step(self, action):
        observation, *rest = super().step(action)
        return observation * np.nan if self.steps % 2 else observation, *rest


def play(kind, steps, measure_memory):
    warnings.simplefilter("ignore")
    shutil.rmtree("scaling", ignore_errors=True)
    env = ng.guard(kind(free(17), Box(-1, 1, (6,))), record_dir="scaling", fault_budget=None)
    if measure_memory:
        tracemalloc.start()
    best = np.inf
    for episode in range(steps // 1000):
        start = time.perf_counter()
        env.reset()
        for _ in range(1000):
            env.step(ACTION)
        if episode >= steps // 2000:  # the later half, where any slowing would show
            best = min(best, time.perf_counter() - start)
    sizes = [path.stat().st_size for path in Path("scaling").glob("*")]
    return best, tracemalloc.get_traced_memory()[1], sizes


def main():
    print("| run | time a step, to the shorter run's | peak memory, MB | files | disk, kB |")
    print("|---|---|---|---|---|")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind, unit, counts in (
            (Idle, "steps", (10**6, 10**7)),
            (Glitching, "faults", (10**5, 10**6)),
        ):
            first = None
            for count in counts:
                steps = count * (2 if kind is Glitching else 1)
                seconds, _, sizes = pool.apply(play, (kind, steps, False))
                memory = pool.apply(play, (kind, steps, True))[1]
                first = first or seconds
                cells = f"{seconds / first:.2f} | {memory / 1e6:.1f} | {len(sizes)}"
                cells += f" | {sum(sizes) / 1e3:.0f}"
                print(f"| {count:,} {unit} | {cells} |", flush=True)
