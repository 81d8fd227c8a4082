"""Time added by `nanguard run`, beside `guard` with the callback.

Each arm needs a process of its own. They take turns at the same seeded work, and are started anew
several times, since one process can be faster than its twin.
"""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

STARTS, SECONDS = 8, 20
PYTHON, RUN = [sys.executable], [sys.executable, "-m", "nanguard_env", "run"]
TRAINER = """
import sys, time
import gymnasium as gym, torch
from stable_baselines3 import PPO

torch.set_num_threads(1)
env, callback = gym.make("HalfCheetah-v5"), None
if sys.argv[1:]:
    import nanguard_env as ng
    from nanguard_env.integrations.sb3 import NanGuardCallback
    env, callback = ng.guard(env), NanGuardCallback()
model = PPO("MlpPolicy", env, n_steps=128, seed=0)
for _ in sys.stdin:
    start = time.perf_counter()
    model.learn(256, callback, reset_num_timesteps=False)
    print(time.perf_counter() - start, flush=True)
"""
SCRIPTS = {
    "a script that does nothing": "",
    "one that makes and steps an env": "import gymnasium as gym\n"
    "env = gym.make('CartPole-v1'); env.reset(); env.step(0)",
    "one that trains SB3 PPO for one update": "from stable_baselines3 import PPO\n"
    "PPO('MlpPolicy', 'CartPole-v1', n_steps=64, n_epochs=1).learn(64)",
}


def take_turns(arms, seconds):
    """The median ratio of each later arm's time to the first's, and of its difference."""
    rounds, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        order = np.roll(range(len(arms)), len(rounds))
        times = {at: arms[at]() for at in order}
        rounds.append([times[at] for at in range(len(arms))])
    first, others = np.hsplit(np.array(rounds), [1])
    return np.median(others / first, axis=0), np.median(others - first, axis=0)


def trainer(command, stack):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    process = stack.enter_context(subprocess.Popen(command, **pipes, text=True))
    stack.callback(process.stdin.close)

    def learn():
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    learn()
    return learn


def ratios_to_bare():
    commands = [*PYTHON, "train.py"], [*PYTHON, "train.py", "guard"], [*RUN, "train.py"]
    with contextlib.ExitStack() as stack:
        return take_turns([trainer(command, stack) for command in commands], SECONDS)[0]


def timed(command):
    def run():
        start = time.perf_counter()
        subprocess.run([*command, "start.py"], capture_output=True, check=True)
        return time.perf_counter() - start

    return run


def main():
    Path("train.py").write_text(TRAINER)
    wrapped, in_place = 100 * (np.array([ratios_to_bare() for _ in range(STARTS)]).T - 1)
    print("| SB3 PPO on HalfCheetah, end to end | time added |\n|---|---|")
    for name, added in (
        ("`guard` and `NanGuardCallback`", wrapped),
        ("`nanguard run`", in_place),
        ("the second less the first (target: at most 0)", in_place - wrapped),
    ):
        print(f"| {name} | {added.mean():.1f}% ± {added.std(ddof=1) / STARTS**0.5:.1f} |")
    print("\n| from start to exit | seconds added | ratio to `python` |\n|---|---|---|")
    for name, source in SCRIPTS.items():
        Path("start.py").write_text(source)
        (ratio,), (added,) = take_turns([timed(PYTHON), timed(RUN)], 90 if "PPO" in name else 10)
        verdict = "" if added < 0.2 else " (missed)"
        print(f"| {name} | {added:.2f}{verdict} | {ratio:.2f} |", flush=True)
