"""Envs on the old package gym."""

from pathlib import Path

import gym as old_gym
import gymnasium as gym
import numpy as np
import pytest

import nanguard_env as ng

from ..helpers import episode, files, incidents, nanguard, python


class Old(old_gym.Env):
    """The API of gym 0.21: `reset` takes nothing, and `step` returns four values."""

    observation_space = old_gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = old_gym.spaces.Box(0, 10, (1,))

    def __init__(self, fuel=3.0):
        self.fuel = fuel

    def reset(self):
        self.t = 0
        return self.np_random.uniform(size=1)

    def step(self, action):
        self.t, self.sent = self.t + 1, action
        reward = np.log(abs(self.fuel - self.t))
        return self.np_random.uniform(size=1), reward, self.t == 10, {}


class Newer(Old):
    def reset(self, seed=None, options=None):
        old_gym.Env.reset(self, seed=seed)
        return super().reset(), {}

    def step(self, action):
        observation, reward, done, info = super().step(action)
        return observation, reward, done, False, info


class Halved(old_gym.Wrapper):
    def step(self, action):
        observation, *rest = self.env.step(action)
        return observation / 2, *rest


MAKERS = {
    "0.21": lambda: Old(4.0),
    "0.26": lambda: Newer(4.0),
    "wrapped": lambda: old_gym.wrappers.TimeLimit(Halved(Newer(4.0)), 8),
}


@pytest.mark.parametrize("name", MAKERS)
def test_it_is_guarded_and_replays_to_its_line(name):
    bare = MAKERS[name]()
    env = ng.guard(bare)
    assert isinstance(env, gym.Env) and env.spec is None
    steps = episode(env, np.float32([0]), seed=1)
    assert np.isfinite([step[1] for step in steps]).all()
    assert (bare.unwrapped.sent, incidents()[0].env_name) == (5, type(bare.unwrapped).__name__)
    assert episode(env, np.float32([0]), seed=1)[0][0] == steps[0][0]
    for given in (None, MAKERS[name]):
        result = ng.replay(files()[0], given)
        assert result.reproduced and "np.log" in result.origin.operation, result.message


def test_a_write_reaches_it():
    bare = Old()
    ng.guard(bare).fuel = 9
    assert bare.fuel == 9


@pytest.mark.parametrize("target", [Old, Newer, Old()], ids=["0.21", "0.26", "an instance"])
def test_check_finds_its_fault(target):
    result = ng.check(target, max_steps=100)
    assert [(one.fault.kind, one.origin.operation[:6]) for one in result.findings] == [
        ("inf", "np.log")
    ]
    assert result.deterministic and not any("Gym" in note for note in result.notes)


def test_the_commands_take_a_script():
    source = Path(__file__).read_text().partition("class Newer")[0].partition("class Old")
    Path("old.py").write_text("import gym as old_gym\nimport numpy as np\n" + "".join(source[1:]))
    assert "np.log" in nanguard("check", "old.py:Old", "--max-steps", 100).stdout
    assert "np.log" in nanguard("replay", files()[0]).stdout


def test_without_shimmy_it_says_what_to_install():
    program = (
        "import sys, gym, nanguard_env as ng; sys.modules['shimmy'] = None; ng.guard(gym.Env())"
    )
    assert "pip install shimmy" in python("-c", program).stderr
