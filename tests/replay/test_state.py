"""Replay of runs whose env has state that the last episode does not show."""

import copy
import dataclasses
import pickle
import random
import warnings
from collections import deque

import gymnasium as gym
import numpy as np
import pytest

import nanguard_env as ng

from ..buggy_envs import Small, floats
from ..helpers import NAN, Scripted, bad, episode, files, incidents
from .tiers import slow_except

ACTION = floats(0.5)


class Quiet(Small):
    """Shows nothing of its state."""

    length = 10

    def start(self):
        pass

    def act(self, action):
        return 0.0

    def observe(self):
        return floats(self.t, 0)


def until_fault(env, before_step=lambda count: None, limit=50_000):
    env.reset(seed=0)
    for count in range(limit):
        before_step(count)
        *_, truncated, info = env.step(ACTION)
        if "nanguard" in info:
            return
        if truncated:
            env.reset()
    raise AssertionError("no fault came")


@dataclasses.dataclass
class Task:
    width: float = 99.0


class Course(Quiet):
    """Four ways to hold one setting."""

    width = 99.0

    def __init__(self):
        self.widths, self.config, self.task = np.full(3, 99.0), {"width": 99.0}, Task()

    def room(self):
        return min(self.width, self.widths[1], self.config["width"], self.task.width) - self.t

    def act(self, action):
        return min(np.sqrt(np.float64(self.room() + 0.5)), 0.1)


class MendedCourse(Course):
    def act(self, action):
        return 0.1


SETTERS = {
    "attribute": lambda env: setattr(env, "width", 7),
    "element": lambda env: env.widths.__setitem__(1, 7),
    "key": lambda env: env.config.update(width=7),
    "nested": lambda env: setattr(env.task, "width", 7),
    "new object": lambda env: setattr(env, "task", Task(7)),
}


@pytest.mark.parametrize("at", slow_except([0, 33, 3000, 3004], 33))
@pytest.mark.parametrize("how", SETTERS)
def test_a_curriculum_replays_to_its_line_and_a_fix_is_known(how, at):
    env = ng.guard(Course(), max_history_mb=0.1)
    until_fault(env, lambda count: count == at and SETTERS[how](env.unwrapped))
    result = ng.replay(files()[0])
    assert result.reproduced, result.message
    assert "np.sqrt" in result.origin.operation
    fixed = ng.replay(files()[0], MendedCourse)
    assert fixed.outcome == "fixed", fixed.message


class Penalty(gym.RewardWrapper):
    weight = 1.0

    def reward(self, reward):
        return np.log(np.float64(self.weight))


def test_a_wrappers_attribute_is_put_back():
    env = ng.guard(Penalty(Quiet()))
    until_fault(env, lambda count: count == 500 and env.set_wrapper_attr("weight", -1.0))
    assert "np.log" in ng.replay(files()[0]).origin.operation


class Wearing(Quiet):
    def __init__(self, life=4_321):
        self.life, self.wear, self.recent = life, np.zeros(2), deque(maxlen=3)

    def act(self, action):
        self.wear += 1
        self.recent.append(self.wear[0])
        return 0 * np.sqrt(self.life - self.recent[0])


def test_state_that_outlives_reset_replays_after_the_history_is_gone():
    until_fault(ng.guard(Wearing(), max_history_mb=0.1))
    assert "np.sqrt" in ng.replay(files()[0]).origin.operation


def test_a_fix_to_a_parameter_is_not_undone():
    until_fault(ng.guard(Wearing(), max_history_mb=0.1))
    result = ng.replay(files()[0], lambda: Wearing(life=10**6))
    assert (result.outcome, "self.life (from 4321" in result.message) == ("fixed", True)


@pytest.mark.parametrize("build", [Wearing, lambda: Wearing()])
def test_a_setting_from_before_the_guard_is_no_fix(build):
    bare = build()
    bare.life = 5
    until_fault(ng.guard(bare))
    result = ng.replay(files()[0], lambda: Wearing())
    assert result.reproduced and "gave self.life the recorded value" in result.message


def test_an_env_that_ran_before_it_was_guarded_replays():
    bare = Wearing(life=95)
    for _ in range(9):
        episode(bare)
    until_fault(ng.guard(bare))
    assert ng.replay(files()[0]).reproduced
    assert ng.replay(files()[0], lambda: Wearing(life=95)).reproduced


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_of_a_guarded_env_keeps_its_own_state(clone):
    env = clone(ng.guard(Course()))
    until_fault(env, lambda count: count == 300 and SETTERS["attribute"](env.unwrapped))
    assert ng.replay(files()[0]).reproduced


def test_the_callers_env_gets_its_settings_back():
    env = ng.guard(Course())
    until_fault(env, lambda count: count == 300 and SETTERS["key"](env.unwrapped))
    mine = Course()
    assert ng.replay(files()[0], mine).reproduced
    assert mine.config == {"width": 99.0}


class Poisoned(Quiet):
    """It makes a NaN in one episode, and shows it much later."""

    def __init__(self, delay):
        self.delay, self.count, self.level = delay, 0, 0.0

    def act(self, action):
        self.count += 1
        self.level += np.log(np.float64(-1)) if self.count == 15 else 0
        return self.level if self.count > self.delay else 0.0


def test_a_bad_value_from_an_earlier_episode_is_traced_to_its_line():
    until_fault(ng.guard(Poisoned(50)))
    assert "np.log" in ng.replay(files()[0]).origin.operation


def test_a_bad_value_from_a_lost_episode_has_no_line():
    until_fault(ng.guard(Poisoned(4000), max_history_mb=0.05))
    result = ng.replay(files()[0])
    assert (result.outcome, result.origin.kind, result.origin.line) == (
        "reproduced",
        "unknown",
        None,
    )


OUTSIDE = {"count": 0}


class Counter:
    count = 0


class Hidden(Quiet):
    """It counts its steps in the named place, and has a fault at one count."""

    on_class = 0

    def __init__(self, place, at):
        self.place, self.at = place, at
        self.count, self.items, self.array, self.inner = 0, [], np.zeros(1), Counter()
        self.iterator, self.large = iter(range(1, 10**9)), np.zeros(100_000)
        self.seen = set()

    def advance(self):
        match self.place:
            case "scalar":
                self.count += 1
                return self.count
            case "list":
                self.items.append(0)
                return len(self.items)
            case "set":
                self.seen.add(len(self.seen))
                return len(self.seen)
            case "array" | "large":
                getattr(self, self.place)[-1] += 1
                return getattr(self, self.place)[-1]
            case "object":
                self.inner.count += 1
                return self.inner.count
            case "iterator":
                return next(self.iterator)
            case "class":
                Hidden.on_class += 1
                return Hidden.on_class
            case "global":
                OUTSIDE["count"] += 1
                return OUTSIDE["count"]
            case "library":
                random.hidden_count += 1
                return random.hidden_count

    def act(self, action):
        return NAN if self.advance() == self.at else 0.0


PLACES = ["scalar", "list", "set", "array", "large", "object", "iterator", "class", "global"]
PLACES += ["library"]
ENVS = ["file", "class", "function", "new", "used", "bare", "same each time"]
# Episodes before the guard, steps under it, and max_history_mb. They take turns.
RUNS = [(0, 1, 16), (3, 1203, 0.1), (0, 37, 0.1), (3, 20, 16), (0, 1200, 0.1), (0, 1001, 16)]


@pytest.mark.parametrize("env", slow_except(ENVS, "used"))
@pytest.mark.parametrize("place", PLACES)
def test_an_unchanged_env_is_never_called_fixed(place, env):
    before, steps, history = RUNS[(PLACES.index(place) + ENVS.index(env)) % len(RUNS)]
    Hidden.on_class = OUTSIDE["count"] = random.hidden_count = 0
    at = 10 * before + steps
    bare = Hidden(place, at)
    for _ in range(before):
        episode(bare)
    guarded = ng.guard(bare, max_history_mb=history)
    until_fault(guarded)
    envs = {"file": None, "class": Hidden, "function": lambda: Hidden(place, at)}
    envs |= {
        "new": Hidden(place, at),
        "used": guarded,
        "bare": bare,
        "same each time": lambda: bare,
    }
    result = ng.replay(files()[0], envs[env], locate=False)
    del random.hidden_count
    assert result.outcome != "fixed", result.message
    if place in ("scalar", "array", "object", "class", "global"):
        assert result.reproduced, result.message


class Drawn(Quiet):
    def __init__(self):
        rng = np.random.default_rng()
        self.cliffs, self.is_steep = rng.random(100) < 0.01, rng.random() < 0.5

    def act(self, action):
        return NAN if self.is_steep and self.cliffs.any() else 0.0


def test_what_was_drawn_as_the_env_was_built_is_put_back():
    bare = next(env for env in iter(Drawn, None) if env.is_steep and env.cliffs.any())
    until_fault(ng.guard(bare))
    for env in [None, Drawn(), lambda: Drawn()] * 5:
        assert ng.replay(files()[0], env, locate=False).reproduced


def test_data_that_was_set_before_the_guard_is_no_fix_but_mended_data_is():
    class Table(Quiet):
        def __init__(self):
            self.prices = np.load("prices.npy")

        def act(self, action):
            return 0 / self.prices[self.t]

    np.save("prices.npy", np.ones(100))
    bare = Table()
    bare.prices[5] = 0
    until_fault(ng.guard(bare, record_dir="set"))
    assert ng.replay(files("set")[0], Table).reproduced
    np.save("prices.npy", bare.prices)
    until_fault(ng.guard(Table()))
    np.save("prices.npy", np.ones(100))
    assert ng.replay(files()[0], Table).outcome == "fixed"


def test_a_function_that_was_set_from_outside_keeps_an_edit_from_passing_for_a_fix():
    class Pushed(Quiet):
        def __init__(self):
            self.push = lambda t: 0.0

        def act(self, action):
            return self.push(self.t)

    class Edited(Pushed):
        def start(self):
            self.unused = 1

    env = ng.guard(Pushed())
    env.unwrapped.push = lambda t: NAN if t == 5 else 0.0
    until_fault(env)
    result = ng.replay(files()[0], Edited)
    assert (result.outcome, "self.push could not" in result.message) == ("impossible", True)


@pytest.mark.parametrize("place", ["large", "iterator"])
def test_a_changed_env_is_not_called_fixed_if_the_state_was_not_kept(place):
    class Edited(Hidden):
        def observe(self):
            return floats(self.t, 0 * self.t)

    until_fault(ng.guard(Hidden(place, 5003), max_history_mb=0.05))
    result = ng.replay(files()[0], Edited)
    assert (result.outcome, "may not have been reached" in result.message) == ("impossible", True)


def test_a_change_that_only_puts_the_fault_off_is_no_fix():
    class Slower(Hidden):
        def advance(self):
            self.count += 1 if self.count > 40 else 0.5
            return self.count

    until_fault(ng.guard(Hidden("scalar", 55)))
    assert ng.replay(files()[0], Slower).outcome in ("differed", "reproduced")


class Ratio(Quiet):
    epsilon = 0.0

    def observe(self):
        gap = np.float64(5 - self.t)
        return np.array([gap / (abs(gap) + self.epsilon), 0])


@pytest.mark.parametrize(("epsilon", "outcome"), [(1e-8, "fixed"), (0.01, "differed")])
def test_a_fix_may_move_healthy_values_within_the_tolerance(epsilon, outcome):
    until_fault(ng.guard(Ratio()))
    result = ng.replay(files()[0], type("Mended", (Ratio,), {"epsilon": epsilon}))
    assert result.outcome == outcome
    assert ("0.0001" in result.message) == (outcome == "fixed")


def test_another_env_is_no_fix_for_a_fault_at_reset():
    with pytest.raises(ng.NanGuardError):
        ng.guard(Scripted({0: bad()})).reset()
    assert ng.replay(files()[0], "Pendulum-v1").outcome == "impossible"
    assert ng.replay(files()[0], lambda: Scripted()).outcome == "fixed"


def test_the_same_error_from_another_line_is_not_reproduced():
    class Dividing(Quiet):
        def act(self, action):
            return self.speed() + 1 / (3 - self.t)

        def speed(self):
            return 0

    class Other(Dividing):
        def speed(self):
            return 0 / (3 - self.t)

    with pytest.raises(ZeroDivisionError):
        episode(ng.guard(Dividing()))
    assert ng.replay(files()[0], Dividing).reproduced
    assert ng.replay(files()[0], Other).outcome == "differed"


class Sigmoid(Quiet):
    def act(self, action):
        return float(1 / (1 + np.exp(np.float64(self.t * 200))))


@pytest.mark.parametrize("over", ["raise", "warn"])
def test_a_float_error_that_was_set_to_raise_replays(over):
    with warnings.catch_warnings(), np.errstate(over=over):
        warnings.simplefilter("error", RuntimeWarning)
        with pytest.raises((FloatingPointError, RuntimeWarning)):
            episode(ng.guard(Sigmoid()))
    before = np.geterr(), list(warnings.filters)
    result = ng.replay(files()[0])
    assert result.reproduced and "np.exp" in result.origin.source
    assert (np.geterr(), warnings.filters) == before


def test_the_callers_own_strictness_does_not_reach_a_replay():
    until_fault(ng.guard(Ratio()))
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        assert ng.replay(files()[0]).reproduced


def test_an_np_random_that_is_a_random_state_replays():
    class Legacy(Ratio):
        def __init__(self):
            self.task = {"random": np.random.RandomState()}

        np_random = property(lambda self: self.task["random"])

        def act(self, action):
            return self.np_random.rand()

    episode(ng.guard(Legacy()))
    assert ng.replay(files()[0], Legacy).reproduced


def test_an_incident_says_how_many_steps_the_guard_had_seen():
    until_fault(ng.guard(Hidden("scalar", 47)))
    assert (incidents()[0].total_steps, incidents()[0].step) == (47, 7)
