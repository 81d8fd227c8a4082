import contextlib
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box

import nanguard_env as ng

NAN, INF = float("nan"), float("inf")
FREE = Box(-INF, INF, (3,), np.float32)
UNIT = Box(-1, 1, (2,), np.float32)
ZERO = np.zeros(2, np.float32)


class Scripted(gym.Env):
    """At step t it shows [t, t, t] and pays -t / 10, but for what `script[t]` says."""

    def __init__(
        self, script=None, observation_space=FREE, action_space=UNIT, length=10, good=None
    ):
        self.script, self.length, self.good = script or {}, length, good
        self.observation_space, self.action_space = observation_space, action_space
        self.received, self.resets = [], 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.resets = 0, self.resets + 1
        observation, *_, info = self._result()
        return observation, info

    def step(self, action):
        self.received.append(action)
        self.t += 1
        return self._result()

    def _result(self):
        line = self.script.get(self.t, {})
        line = line if self.resets in line.get("in_episodes", [self.resets]) else {}
        if "raises" in line:
            raise line["raises"]
        good = np.full(3, self.t, np.float32) if self.good is None else self.good
        return (
            line.get("observation", good),
            line.get("reward", -self.t / 10),
            line.get("terminated", False),
            self.t >= self.length,
            dict(line.get("info", {})),
        )


def bad(value=NAN, at=1, t=0):
    """A line of a script: an observation with one bad element."""
    observation = np.full(3, t, np.float32)
    observation[at] = value
    return {"observation": observation}


def episode(env, action=None, seed=None, options=None):
    """Each step's five results."""
    env.reset(seed=seed, options=options)
    steps = []
    while not (steps and (steps[-1][2] or steps[-1][3])):
        steps.append(env.step(env.action_space.sample() if action is None else action))
    return steps


@contextlib.contextmanager
def said():
    """The texts of our warnings, once the block has ended. A RuntimeWarning is an error."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error", RuntimeWarning)
        warnings.simplefilter("always", ng.NanGuardWarning)
        yield messages
    messages += [str(one.message) for one in caught if one.category is ng.NanGuardWarning]


def files(directory="nanguard_incidents"):
    return sorted(path for path in Path(directory).glob("*") if path.name != ".gitignore")


def incidents(directory="nanguard_incidents"):
    return sorted(map(ng.load, files(directory)), key=lambda incident: incident.time)


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", timeout=280, **options)


def nanguard(*arguments, **options):
    return python("-m", "nanguard_env", *arguments, **options)
