"""The run's own warning names the line, and the traced env does what it would have."""

import functools
import importlib
import math
import pickle
import re
import sys
import warnings
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st
from pettingzoo import ParallelEnv
from scipy.integrate import odeint
from scipy.interpolate import interp1d

import nanguard_env as ng
from nanguard_env.origin import schedule

from ..buggy_envs import BUGGY, Small, floats, origin_line
from ..helpers import files, incidents, nanguard, python, said
from ..live_runs import CELLS, heard_from, judge
from ..replay.tiers import slow_except

ZERO = np.zeros(1, np.float32)


def is_traced():
    """Whether the caller runs as its reporting twin."""
    return any(type(one).__name__ == "Tracer" for one in sys._getframe(1).f_code.co_consts)


class Timed(Small):
    """`sign` is -1 at one step in every `period`, and otherwise 1."""

    length, period, total = 10, 30, 0

    def start(self):
        pass

    def observe(self):
        return floats(0, 0)

    @property
    def sign(self):
        return -1.0 if self.total % self.period == 5 else 1.0

    def act(self, action):
        self.total += 1
        return self.pay()


class Root(Timed):
    def pay(self):
        self.traced = [*getattr(self, "traced", ()), is_traced()]
        return np.sqrt(self.sign)


def play(env, steps):
    results = []
    env.reset(seed=0)
    for _ in range(steps):
        results.append(env.step(np.zeros(env.action_space.shape, np.float32)))
        if isinstance(env, gym.Env) and any(results[-1][2:4]):
            env.reset()
    return results


def told(env, steps=40, **options):
    """Our warnings, and our error."""
    with said() as messages:
        warnings.simplefilter("ignore", RuntimeWarning)
        try:
            play(ng.guard(env, **options), steps)
        except ng.NanGuardError as error:
            messages.append(str(error))
    return sorted(messages, key=lambda text: "fault_budget" in text)


def line_of(message):
    """The source of the origin's own line."""
    return re.search(r"^Origin: .*\n  .*:\d+\n    (.*)", message)[1]


@pytest.mark.parametrize("name", slow_except(list(BUGGY), "DrainingTank", "StiffSpring", "Orbit"))
def test_the_run_names_the_true_line_or_says_that_it_cannot(name):
    marked = "line" if origin_line(BUGGY[name]) else "cannot tell"
    expected = "cell" if name in CELLS else marked
    heard = heard_from(BUGGY[name])
    assert judge(BUGGY[name], heard.ours) == expected, heard.ours


def test_a_bug_gives_one_warning_one_origin_and_one_summary(capsys):
    with said() as messages:
        warnings.simplefilter("ignore", RuntimeWarning)
        play(env := ng.guard(Root(), record_dir="runs/a b"), 130)
    symptom, origin = messages
    assert symptom.startswith("The env returned NaN in reward at step 5.\n")
    assert origin.startswith("Origin: `np.sqrt(self.sign)` gave nan at step 5.\n")
    assert "self.sign = -1\n  called from" in origin and "return self.pay()" in origin
    assert [one.origin.source for one in incidents("runs/a b")] == [line_of(origin)] * 5
    capsys.readouterr()
    env.close()
    printed = capsys.readouterr().err
    assert printed.count("nanguard_env summary") == 1
    assert re.search(r"nan in reward of Root: .*test_live.py:\d+  return np.sqrt", printed)
    assert re.search(r"`nanguard list .runs.a b.`", printed)


def test_only_the_steps_between_the_first_two_faults_are_traced():
    told(env := Root(), 70)
    assert env.traced == [False] * 5 + [True] * 30 + [False] * 35


def test_trace_false_leaves_the_env_alone():
    assert len(told(env := Root(), 70, trace=False)) == 1
    assert not any(env.traced)


def test_the_envs_of_a_class_share_one_bug_and_one_schedule(monkeypatch):
    monkeypatch.setattr(schedule, "TRIES", [(100.0, 6)])
    with said() as messages:
        warnings.simplefilter("ignore", RuntimeWarning)
        envs = [Root() for _ in range(3)]
        envs[1].total, envs[2].total = -1, 6
        play(SyncVectorEnv([functools.partial(ng.guard, env) for env in envs]), 9)
    assert [sum(env.traced) for env in envs] == [1, 2, 1]
    assert len(messages) == 2 and line_of(messages[1]) == "return np.sqrt(self.sign)"


def test_a_call_that_outlasts_the_try_is_let_go(monkeypatch):
    class Busy(Timed):
        def pay(self):
            return np.sqrt(self.sign) + sum(n * 0.0 for n in range(20_000 * (self.total == 6)))

    monkeypatch.setattr(schedule, "TRIES", [(1e-3, 100)])
    assert "suspect" in told(Busy())[1]


def test_an_error_that_stops_the_run_begins_with_the_origin():
    class Lasting(Timed):
        def pay(self):
            return np.log(-1.0)

    error = told(Lasting(), 100)[-1]
    assert "fault_budget" in error and line_of(error) == "return np.log(-1.0)"


def test_an_exception_has_its_origin_at_once():
    class Dividing(Timed):
        def pay(self):
            return 1 / (1 + self.sign)

    (message,) = told(Dividing(), recover_from=ZeroDivisionError)
    assert line_of(message) == "return 1 / (1 + self.sign)"


def test_each_exception_has_its_own_line():
    class Raising(Timed):
        def pay(self):
            if self.total == 2:
                raise KeyError
            raise ValueError

    with said(), pytest.raises(KeyError):
        play(ng.guard(Raising(), recover_from=ValueError), 2)
    assert [one.origin.source for one in incidents()] == ["raise ValueError", "raise KeyError"]


def test_envs_that_come_and_go_are_one_bug(capsys):
    with said() as messages, np.errstate(invalid="ignore"):
        for _ in range(4):
            play(env := ng.guard(Root()), 6)
            env.close()
    assert len(messages) == 2 and line_of(messages[1]) == "return np.sqrt(self.sign)"
    assert capsys.readouterr().err.count("nanguard_env summary") == 1


class Rare(Timed):
    period = 100

    def pay(self):
        load = np.array([0.0, 2.0])
        share = np.where(load > 0, load / load, 0.0)
        return share.sum() + self.odd_part()

    def odd_part(self):
        return np.log(self.sign)


class RareLiteral(Rare):
    def odd_part(self):
        return 0.0 if self.sign > 0 else math.nan


class RareEngine(Rare):
    def odd_part(self):
        return np.sin(0.0 if self.sign > 0 else -math.inf)


def test_a_fault_that_outlasts_the_trace_gets_a_suspect(monkeypatch):
    monkeypatch.setattr(schedule, "TRIES", [(100.0, 3)] * 3)
    _, origin = told(Rare(), 110)
    assert "suspect" in origin and line_of(origin) == "return np.log(self.sign)"
    assert incidents()[0].origin.kind == "suspect"


@pytest.mark.parametrize("env_class", [RareLiteral, RareEngine])
def test_with_no_evidence_there_is_no_suspect(env_class, monkeypatch):
    monkeypatch.setattr(schedule, "TRIES", [(100.0, 3)])
    _, origin = told(env_class(), 110)
    assert "Cannot tell which line" in origin and "suspect" not in origin


def test_a_force_of_nan_that_mujoco_swallows_gets_a_suspect():
    class Pushing(gym.Wrapper):
        total = 0

        def step(self, action):
            self.total += 1
            self.unwrapped.data.qfrc_applied[0] = np.sqrt(-1.0 if self.total % 40 == 5 else 0.0)
            return self.env.step(action)

    _, origin = told(Pushing(gym.make("HalfCheetah-v5")), 50)
    assert "qfrc_applied[0] = np.sqrt" in line_of(origin)


def test_a_state_that_diverges_is_blamed_where_it_grows_and_gets_no_limit():
    class Regulator(Timed):
        length = 200

        def start(self):
            self.error = 1.0

        def pay(self):
            self.error = 1.5 * self.error
            return -(self.error**2)

    symptom, origin, error = told(Regulator(), 1000)[:3]
    assert line_of(origin) == "self.error = 1.5 * self.error"
    assert "max_magnitude=" not in symptom + error and "fault_reward=" not in error
    assert ng.replay(files()[0], Regulator).origin.source == "self.error = 1.5 * self.error"


def test_a_large_sum_is_not_blamed_for_a_division_by_nearly_nothing():
    class Account(Timed):
        cash = 0.0

        def pay(self):
            self.cash = self.cash + 100.0
            return self.cash / (1e-9 if self.sign < 0 else 1e3)

    assert line_of(told(Account())[1]).startswith("return self.cash /")


def test_a_value_from_an_engine_is_not_blamed_on_the_line_that_reads_it():
    class Arm(Timed):
        angles = np.zeros(2)

        def pay(self):
            memoryview(self.angles)[0] = -math.inf if self.sign < 0 else 0.0
            return np.sin(self.angles).sum()

    assert "such as a physics engine" in told(Arm())[1]
    assert incidents()[0].origin.line is None


MISSING, FAR, BLANK = float("nan"), np.inf, np.full(2, np.nan)


class Named(Timed):
    PENALTY = -math.inf

    def __init__(self, way):
        self.way, self.last, self.best, self.reach = way, np.nan, math.inf, math.inf

    def pay(self):
        harmless = min(self.reach, 1.0) + np.isnan(self.last)
        return getattr(self, self.way)() if self.sign < 0 else harmless

    def of_module(self):
        return MISSING

    def of_class(self):
        return self.PENALTY

    def of_default(self, default=np.nan):
        return default

    def of_array(self):
        return BLANK.copy()[0]

    def of_env(self):
        return self.reach

    def of_pandas(self):
        return pd.Series([], dtype=float).mean()

    def on_two_lines(self):
        reward = FAR
        self.nearest = min(FAR, 1.0)
        return reward


@pytest.mark.parametrize(
    ("way", "words", "line"),
    [
        ("of_module", "`MISSING` is the constant nan", "return MISSING"),
        ("of_class", "`self.PENALTY` is the constant -inf", "return self.PENALTY"),
        ("of_default", "`default` is the constant nan", "return default"),
        ("of_array", "BLANK[0] already held it", "return BLANK.copy()[0]"),
        ("of_env", "self.reach already held it", "return self.reach"),
        ("of_pandas", "mean()` gave nan", "return pd.Series([], dtype=float).mean()"),
        ("on_two_lines", "It came from one of these", None),
    ],
)
def test_a_constant_that_has_a_name_is_told_from_its_other_uses(way, words, line):
    assert words in told(Named(way))[1]
    assert incidents()[0].origin.source == line


def test_a_global_that_a_step_has_spoilt_is_no_constant():
    class Leaking(Timed):
        def pay(self):
            global leak
            leak = math.nan if self.total == 5 else leak if self.total > 1 else 0.0
            return leak

    assert "Cannot tell which line made it" in told(Leaking(), 100)[1]


class Calling(Timed):
    """Each way gives a library a function or an object that makes the NaN."""

    rows = pd.DataFrame({"name": ["a"], "unused": np.nan, "price": 1.0})

    def __init__(self, way):
        self.way, self.each = way, np.vectorize(self.root)

    def start(self):
        self.curve = interp1d([0.0, 2.0], [0.0, 1.0], bounds_error=False)

    def root(self, value):
        return np.sqrt(value)

    def pay(self):
        return getattr(self, self.way)()

    def solver(self):
        return odeint(lambda y, t: [self.root(self.sign) - y[0]], [1.0], [0, 0.1])[-1, 0]

    def applied(self):
        return pd.Series([1.0, self.sign]).apply(self.root).iloc[1]

    def vectorized(self):
        return self.each([1.0, self.sign])[1]

    def row_with_text(self):
        row = self.rows.iloc[0].copy()
        row["price"] = self.root(np.float32(self.sign))
        return row["price"]

    def interpolated(self):
        return float(self.curve(self.sign))


@pytest.mark.parametrize(
    "way", ["solver", "applied", "vectorized", "row_with_text", "interpolated"]
)
def test_a_value_that_passes_through_a_library_keeps_its_line(way):
    line = (
        "return float(self.curve(self.sign))" if way == "interpolated" else "return np.sqrt(value)"
    )
    assert line_of(told(Calling(way))[1]) == line


def test_envs_with_different_wrappers_of_the_users_have_bugs_of_their_own():
    class Logs(gym.RewardWrapper):
        def reward(self, reward):
            return np.log(reward)

    class Roots(gym.RewardWrapper):
        def reward(self, reward):
            return np.sqrt(reward)

    with said() as messages, np.errstate(invalid="ignore"):
        for wrapper in (Logs, Roots, Roots):
            play(ng.guard(wrapper(gym.make("Pendulum-v1"))), 2)
    lines = [line_of(text) for text in messages if text.startswith("Origin")]
    assert lines == ["return np.log(reward)", "return np.sqrt(reward)"]


class Market(Timed):
    def __init__(self):
        days = pd.date_range("2020-01-01", periods=2000)
        self.table = pd.DataFrame({"open": 1.0, "close": np.arange(2000.0)}, days)
        self.table.iloc[[5, 35], 1] = np.nan
        self.array = self.table.to_numpy(np.float32)
        self.by_name = {"s3cret": list(self.table["close"][:50])}


READINGS = {
    "table": lambda env: env.table["close"].iloc[env.total],
    "array": lambda env: env.array[env.total].sum(),
    "list": lambda env: sum(one[env.total] for one in env.by_name.values()),
}


@pytest.mark.parametrize(
    ("reading", "cell"),
    [
        ("table", "self.table.iloc[35, 1] (column 'close', row '2020-02-05"),
        ("array", "self.array[35, 1] (column 'close', row '2020-02-05"),
        ("list", "self.by_name['s3cret'][35]"),
    ],
)
def test_data_is_named_by_its_cell_and_its_labels_stay_private(reading, cell):
    env = Market()
    env.pay = functools.partial(READINGS[reading], env)
    assert cell in told(env)[1]
    assert cell in incidents()[0].origin.explanation
    with np.load(files()[0]) as file:
        assert not re.search(b"s3cret|2020-02", file["header"].item())
        assert (b"column 'close'" in file["header"].item()) == (reading != "list")


def test_text_beside_the_numbers_is_never_shown():
    class Keyed(Timed):
        def pay(self):
            settings = {"token": "s3cret", "depth": self.sign}
            return (lambda token, depth: np.sqrt(depth))(**settings) + np.size(
                [self.sign, "s3cret"]
            )

    assert "s3cret" not in told(Keyed())[1].partition("called from")[0]


def test_state_that_was_spoilt_before_the_trace_is_not_called_data():
    class Worn(Timed):
        def __init__(self):
            self.wear = np.zeros(50)

        def pay(self):
            if self.total == 5:
                self.wear[3] = np.log(-1.0)
            return self.wear.sum() if self.t == 5 else 0.0

    assert "Cannot tell which line made it. self.wear[3] held it" in told(Worn())[1]


class Rows(gym.vector.VectorEnv):
    metadata = {"autoreset_mode": "SameStep"}
    num_envs, total = 4, 0
    single_observation_space, single_action_space = Box(-np.inf, np.inf, (2,)), Box(-1, 1, (1,))
    observation_space = batch_space(single_observation_space, 4)
    action_space = batch_space(single_action_space, 4)

    def __init__(self, field):
        self.field = field

    def reset(self, *, seed=None, options=None):
        return np.zeros((4, 2), np.float32), {}

    def step(self, actions):
        self.total += 1
        depth = np.where((np.arange(4) == 2) & (self.total % 30 == 5), -1.0, 1.0)
        ignored = np.where(depth < 0, 0.0, np.log(depth))
        values = {"observation": ignored, "reward": ignored, self.field: np.sqrt(depth)}
        no = np.zeros(4, bool)
        return np.stack([ignored, values["observation"]], 1), values["reward"], no, no, {}


@pytest.mark.parametrize("field", ["observation", "reward"])
def test_a_row_of_a_numpy_batch(field):
    assert "`np.sqrt(depth)` gave nan at step 35" in told(Rows(field))[1]


def test_a_sub_env_of_a_batch_in_this_process():
    class LookingAhead(Timed):
        def pay(self):
            return float(len(pickle.dumps(vars(self))))

    healthy = LookingAhead()
    _, origin = told(SyncVectorEnv([lambda: healthy, Root]))
    assert line_of(origin) == "return np.sqrt(self.sign)" and "sub-env 1" in origin
    assert not {"step", "reset"} & vars(healthy).keys()


def test_one_of_several_agents():
    class Pair(ParallelEnv):
        possible_agents, total = ["a", "b"], 0

        def observation_space(self, agent):
            return Small.observation_space

        def action_space(self, agent):
            return Small.action_space

        def reset(self, seed=None, options=None):
            self.agents = ["a", "b"]
            return dict.fromkeys("ab", floats(0, 0)), {"a": {}, "b": {}}

        def step(self, actions):
            self.total += 1
            rewards = {"a": 0.0, "b": np.sqrt(-1.0 if self.total % 4 == 2 else 1.0)}
            no = dict.fromkeys("ab", False)
            return dict.fromkeys("ab", floats(0, 0)), rewards, no, no, {"a": {}, "b": {}}

    with said() as messages, np.errstate(invalid="ignore"):
        (env := ng.guard(Pair())).reset()
        for _ in range(6):
            env.step(dict.fromkeys("ab", ZERO))
    assert "np.sqrt" in line_of(messages[1]) and "agent 'b'" in messages[1]


class Tricky(Timed):
    """It does what a careless tracer would change."""

    def start(self):
        self.missing, self.scale = np.nan, lambda value: 2 * value

    def pay(self):
        values = np.array([1.0, np.nan, 3.0])
        for at, value in enumerate(values[:2]):
            values[at + 1] = value + 1
        bonus = float(self.missing is np.nan) + self.np_random.normal()
        bonus += pickle.loads(cloudpickle.dumps(lambda value: value + 1))(1)
        log = np.full(2, np.nan)
        log.resize(3)
        return self.scale(values.sum() + bonus) * np.sqrt(self.sign)


@settings(max_examples=5)
@given(st.integers(7, 40))
def test_a_traced_step_returns_exactly_what_it_would_have(period):
    bare, guarded = Tricky(), Tricky()
    bare.period = guarded.period = period
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pairs = zip(play(bare, 50), play(ng.guard(guarded, record_dir=None), 50), strict=True)
    healthy = [(one[1], two[1]) for one, two in pairs if not np.isnan(one[1])]
    assert len(healthy) > 40 and all(one == two for one, two in healthy)
    assert guarded.total == 50


def test_between_traced_steps_the_env_pickles_as_it_was():
    with said(), np.errstate(invalid="ignore"):
        play(env := ng.guard(Tricky()), 25)
        assert b"nanguard" not in cloudpickle.dumps(env.unwrapped.scale)
        play(plain := ng.guard(Root()), 9)
        assert ng.stats(pickle.loads(pickle.dumps(plain)))["faults"] == 1


EDITED = """
import numpy as np

def pay(sign):
    return 1.0 + np.sqrt(sign)
"""


def test_a_file_that_is_edited_during_the_run_does_not_change_it(monkeypatch):
    Path("edited_later.py").write_text(EDITED)
    monkeypatch.syspath_prepend(Path.cwd())
    module = importlib.import_module("edited_later")
    Path("edited_later.py").write_text(EDITED.replace("1.0 +", "1.0 -"))

    class Using(Timed):
        def pay(self):
            return module.pay(self.sign)

    with said(), np.errstate(invalid="ignore"):
        assert {result[1] for result in play(ng.guard(Using()), 20)} == {0.0, 2.0}
    del sys.modules["edited_later"]


def test_a_helper_that_only_the_fault_calls_is_traced_too(monkeypatch):
    Path("rare_branch.py").write_text(EDITED)
    monkeypatch.syspath_prepend(Path.cwd())
    helper = importlib.import_module("rare_branch").pay

    class Using(Timed):
        def pay(self):
            return helper(self.sign) if self.sign < 0 else 0.0

    assert line_of(told(Using())[1]) == "return 1.0 + np.sqrt(sign)"
    del sys.modules["rare_branch"]


SCRIPT = """
import gymnasium as gym, numpy as np, nanguard_env as ng

class Tank(gym.Env):
    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, levels):
        self.levels = iter(levels)

    def reset(self, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), np.sqrt(next(self.levels)), False, False, {}

def main():
    envs = gym.vector.AsyncVectorEnv([lambda: ng.guard(Tank([1, -1] * 9))], context="spawn")
    envs.reset()
    for _ in range(4):
        envs.step(envs.action_space.sample())
    envs.close()

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_in_a_spawned_worker():
    Path("train.py").write_text(SCRIPT)
    result = python("train.py")
    assert "Origin: `np.sqrt(next(self.levels))` gave nan at step 4." in result.stderr
    assert "train.py:14" in nanguard("show", files()[0]).stdout
