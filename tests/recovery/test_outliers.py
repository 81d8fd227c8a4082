import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from hypothesis import given
from hypothesis import strategies as st

import nanguard_env as ng

from ..helpers import FREE, INF, NAN, UNIT, ZERO, Scripted, bad, episode, files, incidents, said

ONES = np.ones(3, np.float32)


def play(script, length=300, settings=None, **options):
    env = ng.guard(Scripted(script, length=length, **{"good": ONES, **(settings or {})}), **options)
    with said() as messages:
        steps = episode(env, ZERO)
    return steps, ng.stats(env), messages


class Orbit(gym.Env):
    observation_space, action_space = FREE, UNIT
    gap, total = 1e-8, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return ONES, {}

    def step(self, action):
        self.total += 1
        distance = max(abs(self.total - 425), self.gap)
        pull = 1 / distance
        return np.float32([1, pull, 1]), 0.0, False, self.total % 50 == 0, {}


@pytest.mark.parametrize("mode", ["warn", "repair"])
def test_a_spike_replays_to_its_line_and_a_fix_is_proved(mode):
    class Softened(Orbit):
        gap = 1e-3

    env = ng.guard(Orbit(), on_outlier=mode)
    for _ in range(9):
        episode(env, ZERO)
    result = ng.replay(files()[0], Orbit)
    assert (result.outcome, result.fault.kind) == ("reproduced", "outlier")
    assert result.origin.source == "pull = 1 / distance"
    assert ng.replay(files()[0], Softened).outcome == "fixed"


@pytest.mark.parametrize(
    ("dtype", "script", "outliers"),
    [
        (np.float32, {250: bad(9e3)}, 0),
        (np.float32, {250: bad(2e4)}, 1),
        (np.float32, {230: bad(100), 250: bad(2e4)}, 0),
        (np.float64, {250: bad(1e5)}, 0),
        (np.float64, {250: bad(2e5)}, 1),
        (np.float64, {250: {"reward": -5e4}}, 1),
        (np.float64, {230: {"reward": -100.0}, 250: {"reward": -5e4}}, 0),
    ],
)
def test_the_least_outlier(dtype, script, outliers):
    settings = {"observation_space": Box(-INF, INF, (3,), dtype)}
    assert play(script, settings=settings)[1]["outliers"] == outliers


def test_ignore_says_nothing():
    steps, counts, messages = play({250: bad(1e6)}, on_outlier="ignore")
    assert (steps[249][0][1], counts["outliers"], messages, files()) == (1e6, 0, [], [])


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'warn', 'repair' or 'ignore'"):
        ng.guard(Scripted(), on_outlier="clip")


def test_a_spike_does_not_raise_the_limit_and_is_no_penalty():
    script = {250: {"reward": -1e9}, 260: {"reward": -1e7}, 270: {"reward": NAN}}
    steps, counts, messages = play(script, on_fault="recover")
    assert (counts["outliers"], counts["faults"], len(messages)) == (2, 1, 2)
    assert steps[269][1] == pytest.approx(-26.9)


def test_on_fault_raise_leaves_an_outlier_a_warning():
    assert play({250: bad(1e6)}, on_fault="raise")[1]["outliers"] == 1


def test_outliers_that_last_become_the_new_scale():
    _, counts, messages = play({t: bad(1e6) for t in range(250, 301)})
    assert (counts["outliers"], len(messages), len(files())) == (3, 1, 1)


def test_each_field_of_a_dict_has_its_own_scale():
    good = {"price": ONES * 1e6, "speed": ONES}
    settings = {"observation_space": Dict(price=FREE, speed=FREE), "good": good}
    play({250: {"observation": {**good, "speed": ONES * 1e6}}}, settings=settings)
    assert [(one.kind, one.field) for one in incidents()] == [("outlier", "observation.speed")]


HEALTHY = {
    "a prize after no reward at all": {t: {"reward": 1e6 * (t == 250)} for t in range(301)},
    "a prize of 1,000 steps": {t: {"reward": 5e5 if t == 250 else -500.0} for t in range(301)},
    "prizes that grow": {250 + 5 * n: {"reward": 10.0 ** (2 * n)} for n in range(5)},
    "a large value while it warms up": {5: bad(1e6), 250: bad(1e6)},
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_outlier(name):
    assert play(HEALTHY[name])[2] == []


def test_a_value_within_real_bounds_is_no_outlier_but_one_within_stand_ins_is():
    for high, outliers in ((1e7, 0), (1e10, 1), (INF, 1)):
        settings = {"observation_space": Box(0, high, (3,))}
        assert play({250: bad(1e6)}, settings=settings)[1]["outliers"] == outliers


@pytest.mark.slow
@given(
    st.sampled_from([np.float32, np.float64, list]),
    st.sampled_from([1, 3, 400]),
    st.floats(1e-3, 1e3),
    st.floats(1.5, 500),
)
def test_growth_is_never_an_outlier_and_a_jump_always_is(kind, size, start, factor):
    def shown(value):
        return {"observation": [value] * size if kind is list else np.full(size, value, kind)}

    growing = {t: shown(min(start * factor ** max(t - 210, 0), 1e9)) for t in range(281)}
    jumping = {t: shown(max(start * 1001, 14e4) if t == 250 else start) for t in range(281)}
    settings = {"observation_space": Box(-INF, INF, (size,))}
    counts = [play(one, 280, settings, record_dir=None)[1] for one in (growing, jumping)]
    assert [(one["outliers"], one["faults"]) for one in counts] == [(0, 0), (1, 0)]
