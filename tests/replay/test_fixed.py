"""`fixed` needs a change that somebody made. Each case trains, changes something and replays."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import nanguard_env as ng

from .. import helpers
from ..buggy_envs import Small, floats
from ..helpers import files
from . import in_process
from .tiers import slow_except

SCRIPT = """
import glob, os, sys, time
import gymnasium as gym, numpy as np, pandas as pd
import nanguard_env as ng

JOB = os.environ["JOB"]
STARTED = time.time()
FLOOR = -1.0

def root(x):
    return np.sqrt(max(x, FLOOR))

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, table=None, gain=1.0):
        self.table, self.gain, self.prices = table, gain, np.loadtxt(SOURCE)
        self.job, self.folder, self.pid = os.environ["JOB"], os.listdir("jobs"), os.getpid()

    def reset(self, *, seed=None, options=None):
        self.t, self.names = 0, (JOB, STARTED)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1  # counts the steps
        reward = REWARD if self.t == 3 else 0.0
        return np.zeros(1, np.float32), reward, False, False, {}

def make_env():
    return Mine(pd.read_csv("table.csv"))

def train(steps=4):
    env = ng.guard(MAKE)
    env.reset(seed=0)
    for _ in range(steps):
        env.step(np.zeros(1, np.float32))

if __name__ == "__main__":
    train()
"""
OUTSIDE = "np.nan if os.path.exists('feed_is_down') else 0.0"


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


@pytest.fixture(autouse=True)
def job(monkeypatch):
    """`train` and `replayed` change it."""
    monkeypatch.setenv("JOB", "none")


def train(reward, make="Mine()", price="1", cell="1", source='"prices.txt"', runner=in_process):
    script = SCRIPT.replace("REWARD", f"({reward})").replace("MAKE", make).replace("SOURCE", source)
    Path("train.py").write_text(script)
    Path("prices.txt").write_text("2\n" * 3 + f"{price}\n" + "2\n" * 20)
    Path("table.csv").write_text("day,price\n" + "1,2\n" * 3 + f"7,{cell}\n" + "1,2\n" * 20)
    Path("jobs").mkdir()
    Path("feed_is_down").touch()
    os.environ["JOB"] = "first"
    done = runner.python("train.py")
    assert files(), done.stderr
    Path("feed_is_down").unlink()


def replayed(*arguments, runner=in_process):
    os.environ["JOB"] = "second"
    done = runner.nanguard("replay", files()[0], "--json", *arguments)
    return json.loads(done.stdout)


NO_FIXES = {
    "nothing": lambda: None,
    "a new file": lambda: Path("jobs/new").touch(),
    "a new row": lambda: edit("prices.txt", "1\n", "1\n2\n"),
    "another price": lambda: edit("prices.txt", "1\n", "3\n"),
    "a new row of a table": lambda: edit("table.csv", "7,1\n", "7,1\n1,2\n"),
    "a comment": lambda: edit("train.py", "  # counts the steps", "\n        # counts\n"),
    "the training loop": lambda: edit("train.py", "steps=4", "steps=9"),
}


@pytest.mark.parametrize("arguments", [[], ["--env", "train.py:make_env"]], ids=["file", "named"])
@pytest.mark.parametrize("change", slow_except(NO_FIXES, "a new row", "a comment"))
def test_a_value_that_comes_out_otherwise_today_is_no_fix(change, arguments):
    train(OUTSIDE, "make_env()")
    NO_FIXES[change]()
    result = replayed(*arguments)
    assert result["outcome"] == "impossible", result["message"]


@pytest.mark.slow
def test_nor_is_another_process():
    train(OUTSIDE, "make_env()", runner=helpers)
    assert replayed(runner=helpers)["outcome"] == "impossible"
    assert replayed("--env", "train.py:make_env", runner=helpers)["outcome"] == "impossible"


@pytest.mark.parametrize(
    ("old", "new"),
    [("root(-self.gain)", "root(self.gain)"), ("max(x, FLOOR)", "abs(x)"), ("= -1.0", "= 0.0")],
    ids=["method", "function", "assignment"],
)
def test_an_edit_of_what_the_env_uses_is_a_fix(old, new):
    train("root(-self.gain)")
    assert replayed()["reproduced"]
    edit("train.py", old, new)
    assert replayed()["outcome"] == "fixed"


def test_so_is_an_argument_that_the_user_names():
    train("root(-self.gain)")
    assert replayed("--arg", "gain=-1.0")["outcome"] == "fixed"


def test_so_is_data_that_has_lost_its_bad_value():
    train("self.prices[3]", price="nan")
    assert replayed()["reproduced"]
    edit("prices.txt", "nan", "2")
    assert replayed()["outcome"] == "fixed"


@pytest.mark.parametrize(
    "source", ['["inf" if os.getenv("JOB") == "first" else "1"] * 2', 'max(glob.glob("day_*"))']
)
def test_other_numbers_from_the_surroundings_are_no_fix(source):
    np.savetxt("day_1", [np.nan, 1, 2, 3, 4])
    train("self.prices[0]", source=source)
    np.savetxt("day_2", [5, 6, 7, 8, 9])
    assert replayed()["outcome"] != "fixed"


def test_a_mended_value_that_had_no_part_in_the_fault_is_no_fix():
    train(OUTSIDE, price="nan")
    edit("prices.txt", "nan", "2")
    assert replayed()["outcome"] == "impossible"


def test_other_data_that_a_global_chooses_is_no_fix():
    Path("first.txt").write_text("nan\n1\n")
    Path("second.txt").write_text("1\n1\n")
    train("self.prices[0]", source='f"{JOB}.txt"')
    assert replayed()["outcome"] != "fixed"


def test_a_mended_table_that_is_an_argument_is_a_fix():
    train("self.table.price[3]", "make_env()", cell="")
    assert replayed("--env", "train.py:make_env")["reproduced"]
    edit("table.csv", "7,\n", "7,2\n")
    result = replayed("--env", "train.py:make_env")
    assert result["outcome"] == "fixed" and "lacks" not in result["message"], result["message"]


TYPED_IN = """
class Typed(Small):
    def start(self):
        pass

    def observe(self):
        return floats(0, 0)

    def act(self, action):
        return np.sqrt(2.5 - self.t)
"""


def typed_in(source):
    """A class with no file, as at Python's prompt."""
    names = {"__name__": "typed_in", "Small": Small, "floats": floats, "np": np}
    exec(compile(source, "<stdin>", "exec"), names)
    return names["Typed"]


def test_an_edit_to_an_env_with_no_source_is_a_fix():
    helpers.episode(ng.guard(typed_in(TYPED_IN)()))
    assert ng.replay(files()[0], typed_in(TYPED_IN)).reproduced
    mended = typed_in(TYPED_IN.replace("2.5 - self.t", "max(2.5 - self.t, 0)"))
    assert ng.replay(files()[0], mended).outcome == "fixed"
