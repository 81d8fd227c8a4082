"""`check` on envs that hang, follow the old API, write files, or share the process."""

import concurrent.futures
import contextlib
import sqlite3
import sys
import threading
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import nanguard_env as ng
from nanguard_env.check import search
from nanguard_env.replay.rebuild.sources import source_for
from nanguard_env.stack import layers

from ..helpers import Scripted, nanguard, python


class Spinning(Scripted):
    def step(self, action):
        angle = np.float64(1) / (3 - self.t)
        while angle > np.pi:
            for _ in range(2):
                angle = self.turned(angle)
        return super().step(action)

    def turned(self, angle):
        return angle - np.pi


class Waiting(Scripted):
    def reset(self, **arguments):
        time.sleep(200)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(search, "_GRACE", 0.5)


@pytest.mark.parametrize("in_thread", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_endless_loop_is_named_with_its_values(impatient, in_thread):
    def run():
        return ng.check(Spinning, max_seconds=0.5)

    result = concurrent.futures.ThreadPoolExecutor().submit(run).result() if in_thread else run()
    (found,) = result.findings
    assert (found.fault.kind, found.fault.step, found.incident) == ("hang", 4, None)
    assert (found.origin.source, found.origin.inputs) == ("while angle > np.pi:", {"angle": "inf"})
    assert not result.deterministic


def test_a_call_that_blocks_is_named(impatient):
    (found,) = ng.check(Waiting, max_seconds=0.5).findings
    assert (found.fault.step, found.origin.source) == (0, "time.sleep(200)")


@pytest.mark.slow
def test_the_command_ends_though_the_env_swallows_interruptions():
    Path("env.py").write_text(
        "import time\nfrom tests.helpers import Scripted\nclass Stubborn(Scripted):\n"
        "    def step(self, action):\n        while self.length:\n            try:\n"
        "                time.sleep(200)\n            except:\n                pass\n"
    )
    result = nanguard("check", "env.py:Stubborn", "--max-seconds", 0.1)
    assert (result.returncode, "while self.length" in result.stderr) == (1, True)


class OldReset(Scripted):
    def reset(self):
        return super().reset()[0]


class BareReset(Scripted):
    def reset(self, seed=None, options=None):
        return super().reset()[0]


class OldStep(Scripted):
    def step(self, action):
        observation, reward, _, done, info = super().step(action)
        return observation, reward, done, info


class AllOld(OldReset, OldStep):
    pass


FIXES = ("def reset(self, *, seed=None", "return observation, {}", "reward, terminated, truncated")


@pytest.mark.parametrize(
    ("env", "named"),
    [(OldReset, [1, 1, 0]), (BareReset, [0, 1, 0]), (OldStep, [0, 0, 1]), (AllOld, [1, 1, 1])],
)
def test_each_part_of_the_old_api_is_named_and_nothing_is_vouched_for(env, named):
    result = ng.check(env, max_steps=200)
    notes = " ".join(result.notes)
    assert [fix in notes for fix in FIXES] == named
    assert not result.ok and not result.deterministic
    assert "No step came out healthy" in notes and "gave other values" not in notes


def test_other_threads_keep_their_warnings():
    def other_thread():
        warnings.warn("theirs", stacklevel=1)

    def make():
        warnings.warn("the env's", stacklevel=1)
        thread = threading.Thread(target=other_thread)
        thread.start()
        thread.join()
        return Scripted()

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ng.check(make, max_steps=50)
    assert {str(one.message) for one in said} == {"theirs"}


@pytest.mark.parametrize("mode", ["w", "a", "r+"])
def test_an_env_writes_to_a_copy_of_a_file_and_reads_that_back(mode):
    Path("log.txt").write_text("a night of training")

    def make():
        with open("log.txt", mode) as file:
            file.write("again")
        assert "again" in Path("log.txt").read_text()
        return Scripted()

    assert ng.check(make, max_steps=50).ok
    assert Path("log.txt").read_text() == "a night of training"


def test_an_env_writes_to_a_copy_of_a_database():
    def make():
        with contextlib.closing(sqlite3.connect("runs.db")) as database, database:
            database.execute("create table if not exists runs (n)")
            database.execute("insert into runs values (1)")
        return Scripted()

    make()
    before = Path("runs.db").read_bytes()
    assert ng.check(make, max_steps=50).ok
    assert Path("runs.db").read_bytes() == before


@pytest.mark.slow
def test_the_env_is_closed_after_a_hang(impatient):
    closed = []

    class Closing(Waiting):
        def close(self):
            closed.append(True)

    assert not ng.check(Closing, max_seconds=0.5).ok
    assert closed == [True]


def test_a_wrapper_that_would_show_or_film_the_env_is_taken_off():
    def make():
        shown = gym.wrappers.HumanRendering(gym.make("CartPole-v1", render_mode="rgb_array"))
        return gym.wrappers.TransformReward(shown, float)

    names = [type(layer).__name__ for layer in layers(source_for(make).make())]
    assert names[:2] == ["TransformReward", "TimeLimit"]


@pytest.mark.slow
def test_the_standard_library_is_known_where_python_is_reached_through_a_link():
    Path("opt").symlink_to(sys.base_prefix)
    script = (
        "import os, sys; sys.base_prefix = os.path.abspath('opt'); sys.modules.pop('sysconfig', 0);"
        "import contextlib, nanguard_env.user_code as ours;"
        "print(ours.is_library(contextlib.__file__))"
    )
    assert python("-c", script).stdout == "True\n"
