"""Training scripts that know nothing of the package, and running them with and without it."""

import re
from pathlib import Path

from ..helpers import nanguard, python

# `guard` would change both of its spaces. FAULT_EVERY in the environment gives it a bug.
PUMP = """
import hashlib, os, sys
import gymnasium as gym
import numpy as np

class Pump(gym.Env):
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
    action_space = gym.spaces.Box(0, 0.5, (1,), np.float32)

    def __init__(self, config=None, render_mode=None):
        self.total, self.period = 0, int(os.environ.get("FAULT_EVERY", 10**9))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.level = 0, self.np_random.uniform()
        return np.float32([self.level, 0]), {}

    def step(self, action):
        self.t, self.total = self.t + 1, self.total + 1
        self.level += 0.1 * float(action[0]) + 0.01 * self.np_random.normal()
        flow = np.sqrt(1.0 - 2.0 * (self.total % self.period == 0))
        return np.float32([self.level, flow]), -abs(self.level), False, self.t >= 20, {}

def show(weights):
    arrays = [np.asarray(one.detach() if hasattr(one, "detach") else one) for one in weights]
    digest = hashlib.sha256(b"".join(one.tobytes() for one in arrays)).hexdigest()
    print("WEIGHTS", len(arrays), digest, all(np.isfinite(one).all() for one in arrays))
"""
LINE = 1 + next(at for at, line in enumerate(PUMP.splitlines()) if "np.sqrt" in line)


def write(source, name="train.py"):
    Path(name).write_text(PUMP + source)


def weights(result):
    """Those that a run has shown, which must have ended well, and with finite ones."""
    assert result.returncode == 0, result.stderr[-4000:]
    shown = re.findall(r"WEIGHTS [1-9].*", result.stdout)
    assert shown and all(line.endswith("True") for line in shown)
    return shown


def summary(result):
    (_, text) = result.stderr.split("nanguard_env summary")
    return text


def assert_same_to_the_bit(*arguments):
    """Returns the summary."""
    bare = weights(python(*arguments))
    guarded = nanguard("run", *arguments)
    assert weights(guarded) == bare
    assert "NanGuardWarning" not in guarded.stderr and not Path("nanguard_incidents").exists()
    return summary(guarded)


def assert_dies_of_nan(result):
    assert result.returncode == 1 and re.search("nan|std >= 0", result.stderr), result.stderr[
        -3000:
    ]


def assert_is_given_its_line(guarded):
    """Returns the summary."""
    assert weights(guarded) and guarded.stderr.count("NanGuardWarning: Origin: `np.sqrt") == 1
    assert re.search(rf"Origin of nan in observation of Pump: \S*\.py:{LINE} ", summary(guarded))
    return summary(guarded)
