import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box

import nanguard_env as ng

from ..helpers import FREE, NAN, UNIT, Scripted, files

ONES = np.ones(3, np.float32)


class Ball(gym.Env):
    observation_space, action_space = FREE, UNIT

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return ONES, {}

    def advance(self):
        self.t += 1
        return np.float64(self.t / 4)


class Inline(Ball):
    def step(self, action):
        terminated = bool(np.arccos(self.advance()) > 2)
        return ONES, 0.0, terminated, self.t >= 9, {}


class ByHelper(Ball):
    def has_fallen(self, cosine):
        angle = np.arccos(cosine)
        return angle > 2

    def step(self, action):
        done = False
        if self.has_fallen(self.advance()):
            done = True
        return ONES, 0.0, done, self.t >= 9, {}


class ByState(Ball):
    def move(self):
        self.angle = np.arccos(self.advance())

    def step(self, action):
        self.move()
        if self.angle > 2:
            return ONES, 0.0, True, False, {}
        return ONES, 0.0, False, self.t >= 9, {}


class Dropped(Ball):
    def step(self, action):
        cosine = self.advance()
        angle = np.where(cosine <= 1, np.arccos(cosine), 0)
        return ONES, 0.0, bool(angle > 2), self.t >= 9, {}


class Handled(Ball):
    def step(self, action):
        angle = np.arccos(self.advance())
        return ONES, 0.0, bool(np.isnan(angle) or angle > 2), self.t >= 9, {}


class OnlyLogged(Ball):
    def step(self, action):
        angle = np.arccos(self.advance())
        return ONES, 0.0, False, self.t >= 9, {"angle": angle}


@pytest.mark.parametrize("env", [Inline, ByHelper, ByState])
def test_a_nan_that_only_decides_terminated_is_found(env):
    (finding,) = ng.check(env, max_steps=200).findings
    assert (finding.fault.kind, finding.fault.field) == ("unseen_nan", "terminated")
    assert "np.arccos" in finding.origin.source and finding.fault.step == 5


@pytest.mark.parametrize("env", [Dropped, Handled, OnlyLogged])
def test_a_nan_that_decides_nothing_is_not(env):
    result = ng.check(env, max_steps=200)
    assert result.ok and not any("float error" in note for note in result.notes)


def test_an_infinity_that_decides_is_only_noted():
    class Still(Ball):
        def step(self, action):
            seconds = self.advance() / 0.0
            return ONES, 0.0, bool(seconds < 1), self.t >= 9, {}

    result = ng.check(Still, max_steps=200)
    assert result.ok and any("divide by zero" in note for note in result.notes)


def test_a_nan_for_terminated_is_traced():
    class Unsure(Ball):
        def step(self, action):
            return ONES, 0.0, np.sqrt(1 - self.advance()) * 0, False, {}

    (finding,) = ng.check(Unsure, max_steps=200).findings
    assert (finding.fault.field, finding.origin.operation[:7]) == ("terminated", "np.sqrt")


class InPlace(Ball):
    def __init__(self):
        self.state = np.zeros(3, np.float32)

    def step(self, action):
        self.state[0] = self.advance()
        return self.state, 0.0, False, self.t >= 9, {}


NOTES = {
    "reuses the buffer of observation": InPlace,
    "fractions such as 0.5, but its space is uint8": lambda: Scripted(
        observation_space=Box(0, 255, (3,), np.uint8), good=ONES / 2
    ),
    "observation[2] reaches 2e+03": lambda: Scripted(good=np.float32([1, 1, -2000])),
}


@pytest.mark.parametrize("words", NOTES)
def test_a_note_comes_only_when_it_is_due(words):
    whole = lambda: Scripted(observation_space=Box(0, 255, (3,), np.uint8), good=ONES)  # noqa: E731
    for env, is_due in ((NOTES[words], True), (Scripted, False), (whole, False)):
        assert any(words in note for note in ng.check(env, max_steps=100).notes) == is_due


class LogReward(gym.RewardWrapper):
    def reward(self, reward):
        return np.log(0.5 + reward)


@pytest.mark.parametrize("is_instance", [False, True])
def test_a_wrapper_above_the_guard_is_named(is_instance):
    def make():
        env = gym.wrappers.NormalizeObservation(ng.guard(Scripted()))
        return gym.wrappers.NormalizeReward(LogReward(env))

    (finding,) = ng.check(make() if is_instance else make, max_steps=200).findings
    assert finding.origin.explanation == "It was made above the guard, by LogReward."
    assert files() == []


def test_a_fault_beneath_the_guard_is_not_put_on_a_wrapper_above_it():
    def make():
        return gym.wrappers.NormalizeReward(ng.guard(Scripted({3: {"reward": NAN}})))

    (finding,) = ng.check(make, max_steps=200).findings
    assert "above" not in finding.origin.explanation and len(files()) == 1
