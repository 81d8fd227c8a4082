import functools
import importlib
import runpy
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import nanguard_env as ng
from nanguard_env.origin.python import instrument
from nanguard_env.origin.python.holders import holders
from nanguard_env.user_code import UserCode

from ... import buggy_envs
from ...buggy_envs import BUGGY, Small, floats, origin_line
from ...helpers import episode, files, nanguard
from ...replay.tiers import slow_except

ONE_OF_EACH_KIND = ["HeadingToGoal", "DelayedSensor", "PythonOverflow", "StiffSpring", "DeadEnd"]


@functools.cache
def origin_in(env_class):
    for steps in (400, 4000):  # most bugs show at once
        if findings := ng.check(env_class, max_steps=steps, record_dir=None).findings:
            return findings[0].origin
    raise AssertionError("check missed the bug")


@pytest.mark.parametrize("name", slow_except(BUGGY, *ONE_OF_EACH_KIND))
def test_check_finds_each_bug_and_replay_names_its_line_or_none(name):
    origin, line = origin_in(BUGGY[name]), origin_line(BUGGY[name])
    assert (origin.file, origin.line) == (buggy_envs.__file__ if line else None, line), origin
    assert (origin.kind == "unknown") == (line is None)


def test_it_gives_the_operation_and_its_inputs():
    origin = origin_in(buggy_envs.HeadingToGoal)
    assert origin.operation == "offset / np.linalg.norm(offset)"
    assert origin.inputs == {"offset": "[0, 0]", "np.linalg.norm(offset)": "0"}
    assert origin.source.startswith("return (offset /")


@pytest.mark.parametrize(
    ("env_class", "held"),
    [
        pytest.param(buggy_envs.PriceTable, ("self.prices", (437, 1)), marks=pytest.mark.slow),
        (buggy_envs.MarketFrame, ("self.frame", (150, 1))),
    ],
)
def test_data_is_named_by_attribute_and_index(env_class, held):
    origin = origin_in(env_class)
    assert (origin.attribute, origin.index) == held


def test_compiled_code_gets_what_is_known_and_no_line():
    origin = origin_in(buggy_envs.CompiledSolver)
    assert "Cannot tell" in origin.explanation
    assert "mujoco.mju_norm" in origin.explanation


TABLE = np.ones(10)
TABLE[4] = np.nan


class ReadsGlobalTable(Small):
    def start(self):
        pass

    def act(self, action):
        return 2 * TABLE[self.t % 10]  # origin

    def observe(self):
        return floats(0, 0)


def test_data_from_before_the_env_points_at_the_line_that_read_it():
    origin = origin_in(ReadsGlobalTable)
    assert (origin.kind, origin.attribute, origin.index) == ("data", "TABLE", (4,))
    assert origin.line == origin_line(ReadsGlobalTable)


class LongEpisode(Small):
    length = 1500
    traced_steps = 0

    def start(self):
        self.hidden = np.ones(3)

    def act(self, action):
        LongEpisode.traced_steps += "finish" in sys._getframe().f_code.co_names
        self.hidden[2] = self.hidden[2] * np.sqrt(np.float64(self.t != 500) - 0.5) / 0.7  # origin
        return 0.0

    def observe(self):
        return floats(self.hidden.sum() if self.t == self.length else 0, 0)


def test_state_that_went_bad_1000_steps_earlier_is_found_by_tracing_only_a_few():
    episode(ng.guard(LongEpisode()))
    assert LongEpisode.traced_steps == 0
    origin = ng.replay(files()[0]).origin
    assert (origin.line, origin.step) == (origin_line(LongEpisode), 500)
    assert (origin.attribute, origin.index) == ("self.hidden", (2,))
    assert 0 < LongEpisode.traced_steps <= 30
    assert "finish" not in LongEpisode.act.__code__.co_names


class Decoys(Small):
    """Other NaNs and infinities, none of which reaches the faulty element."""

    def start(self):
        self.unused, self.best = np.nan, -np.inf

    def act(self, action):
        self.best = max(self.best, -np.inf)
        return 0.0

    def observe(self):
        ignored = np.float64(0) / np.float64(0)
        guilty = np.log(np.float64(4.5 - self.t))  # origin
        everything = np.concatenate([[ignored], np.array([self.unused, 1.0]), [guilty]])
        return np.where([False, True], ignored * everything[1], 0)[:1].tolist() + [everything[3]]  # noqa: RUF005


class SentinelMinusItself(Small):
    def start(self):
        self.best = float("inf")

    def act(self, action):
        return self.best - self.best if self.t == 3 else 0.0  # origin

    def observe(self):
        return floats(0, 0)


class ThroughAView(Small):
    def start(self):
        self.state = np.ones(2, np.float32)
        self.velocity = self.state[1:]

    def act(self, action):
        self.velocity /= np.float32(3 - self.t)  # origin
        return 0.0

    def observe(self):
        return self.state.copy()


class OverAPlaceholder(Small):
    """The bad value is written over a harmless NaN, long before it is read."""

    def start(self):
        self.score = np.nan

    def act(self, action):
        if self.t == 5:
            self.score = np.log(-1.0)  # origin
        return self.score if self.t == 150 else 0.0

    def observe(self):
        return floats(0, 0)


class IntoABuffer(Small):
    def start(self):
        self.buffer = np.zeros(2, np.float32)

    def act(self, action):
        self.buffer[:] = np.nan
        self.buffer[0] = 0
        np.sqrt(floats(3 - self.t), out=self.buffer[1:])  # origin
        return 0.0

    def observe(self):
        return self.buffer.copy()


class InAColumn(Small):
    def start(self):
        self.table = pd.DataFrame({"price": [3.0, 2, 1, -1], "log": np.nan})
        self.table["change"] = self.table.price.pct_change()
        self.table["log"] = np.log(self.table.price)  # origin

    def act(self, action):
        return self.table.loc[self.t % 4, "log"]

    def observe(self):
        return floats(0, 0)


class InAClosure(Small):
    def start(self):
        total = 0.0

        def add(value):
            nonlocal total
            total += np.sqrt(value)  # origin
            return total

        self.add = add

    def act(self, action):
        total = self.add(3.0 - self.t)
        return total if self.t == 100 else 0.0

    def observe(self):
        return floats(0, 0)


class PassesOverNan(Small):
    """The NaN that goes in is not the one that comes out, and the trace cannot know that."""

    def start(self):
        pass

    def act(self, action):
        return pd.Series([1.0, 2.0]).pct_change().std()

    def observe(self):
        return floats(0, 0)


TRICKY = [Decoys, SentinelMinusItself, ThroughAView, OverAPlaceholder, IntoABuffer, InAColumn]


@pytest.mark.parametrize(
    "env_class", slow_except([*TRICKY, InAClosure, PassesOverNan], *TRICKY[:4])
)
def test_it_is_not_misled(env_class):
    assert origin_in(env_class).line == origin_line(env_class), origin_in(env_class)


EDITED = """
import numpy as np
from tests.buggy_envs import Small, floats

class Edited(Small):
    def start(self):
        pass

    def observe(self):
        return floats(0, 0)

    def act(self, action):
        return {reward}
"""


def test_a_file_that_was_edited_is_traced_as_it_is_now(tmp_path):
    file = tmp_path / "edited.py"
    for reward in ("np.log(-1.0)", "np.sqrt(-1.0)"):
        file.write_text(EDITED.format(reward=reward))
        assert origin_in(runpy.run_path(str(file))["Edited"]).operation == reward


PROJECT = {
    "project_env": """
import project_table as data, project_unused
from project_parts import Gauge
from tests.origin.python.test_locate import ReadsGlobalTable

class Measuring(ReadsGlobalTable):
    def act(self, action):
        return Gauge(3 - self.t).level

class Reading(ReadsGlobalTable):
    def act(self, action):
        return data.PRICES[self.t % 3]
""",
    "project_parts": """
import numpy as np
class Gauge:
    def __init__(self, volume):
        self.volume = volume
    @property
    def level(self):
        return np.sqrt(self.volume)
""",
    "project_table": "PRICES = [1.0, 1.0, float('nan')]",
    "project_unused": "BAD = float('nan')\ndef unused(x): return x + 1",
}


@pytest.fixture
def project(monkeypatch):
    for name, source in PROJECT.items():
        Path(f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    yield importlib.import_module("project_env")
    for name in PROJECT:
        del sys.modules[name]


def test_only_the_files_that_run_are_compiled(project, monkeypatch):
    compiled, compile_ = set(), instrument._compile

    def counted(file, *rest):
        compiled.add(Path(file).stem)
        return compile_(file, *rest)

    monkeypatch.setattr(instrument, "_compile", counted)
    assert origin_in(project.Measuring).operation == "np.sqrt(self.volume)"
    assert compiled & {*PROJECT, "conftest"} == {"project_env", "project_parts"}


def test_data_is_found_in_a_module_that_is_named_and_no_other_is_searched(project):
    origin = origin_in(project.Reading)
    assert (origin.kind, origin.attribute, origin.index) == ("data", "PRICES", (2,))
    env = project.Reading()
    found = holders(env, UserCode(env), {project.__file__}, {"data"})
    assert {"PRICES", "BAD"} & {holder.name for holder, _ in found} == {"PRICES"}


@pytest.mark.slow
def test_a_profiler_goes_on_and_the_line_is_still_named(project):
    def profiler(*_):
        pass

    episode(ng.guard(project.Measuring()))
    sys.setprofile(profiler)
    try:
        origin, in_place = ng.replay(files()[0]).origin, sys.getprofile()
    finally:
        sys.setprofile(None)
    assert (origin.operation, in_place) == ("np.sqrt(self.volume)", profiler)


def test_it_reaches_into_an_installed_env():
    env = ng.guard(gym.make("Pendulum-v1", g=float("nan")))
    episode(env, seed=0)
    origin = ng.replay(files()[0]).origin
    assert (origin.attribute, Path(origin.file).name) == ("self.g", "pendulum.py")


def test_pdb_stops_in_the_frame_that_made_the_value():
    (finding, *_) = ng.check(buggy_envs.HeadingToGoal, max_steps=2000).findings
    result = nanguard("replay", finding.incident, "--pdb", input="p offset.tolist(), self.t\nc\n")
    assert f"([0.0, 0.0], {finding.fault.step})" in result.stdout
    assert result.returncode == 0


def test_an_error_in_a_librarys_cython_is_put_down_to_the_users_line():
    class Lottery(Small):
        def start(self):
            self.ticket = 0

        def observe(self):
            return floats(self.ticket, 0)

        def act(self, action):
            weights = np.zeros(2)
            self.ticket = self.np_random.choice(2, p=weights / weights.sum())
            return 0.0

    origin = origin_in(Lottery)
    assert origin.file == __file__ and "weights / weights.sum()" in origin.source
