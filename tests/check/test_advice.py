"""What `check` and `replay` say is true, and what they offer works as printed."""

import time
from pathlib import Path

import numpy as np
import pytest
from gymnasium.spaces import Box

import nanguard_env as ng

from ..helpers import Scripted, episode, files
from ..origin.test_live import Root, Timed

ONE_ENV = """
import gymnasium as gym
from tests.helpers import Scripted

class Settings:
    pass

class Base(Scripted):
    pass

class Orchard(Base):
    pass

class Doubled(gym.RewardWrapper):
    pass
"""


def test_a_file_stands_for_its_only_env():
    Path("orchard.py").write_text(ONE_ENV)
    assert ng.check("orchard.py", max_steps=50).ok
    Path("farm.py").write_text(f"{ONE_ENV}\nclass Field(Base):\n    pass\n")
    with pytest.raises(ng.NanGuardError, match=r"farm\.py:Orchard or farm\.py:Field"):
        ng.check("farm.py")


def test_a_long_episode_is_not_advised_to_be_cut_short():
    result = ng.check(lambda: Scripted(length=700, good=np.zeros(3)), max_steps=3000)
    assert (result.recommendation, "time limit" in str(result.notes)) == ("ng.guard(env)", False)


def test_the_element_that_leaves_its_space_is_named():
    space = Box(np.float32([-99, 0, -99]), np.float32([99, 4, 99]))
    notes = ng.check(lambda: Scripted(observation_space=space), max_steps=50).notes
    assert "On the first, observation[1] was 5, not in [0, 4]." in " ".join(notes)


def test_an_env_that_does_not_replay_gets_its_line_from_the_run():
    class Clocked(Timed):
        def pay(self):
            return np.sqrt(self.sign) * time.perf_counter_ns() % 7

    result = ng.check(Clocked, max_steps=300)
    assert (result.deterministic, result.findings[0].origin.operation) == (
        False,
        "np.sqrt(self.sign)",
    )


class Sized(Root):
    def __init__(self, size):
        self.other = object()


def protect(env):
    return ng.guard(env)


def test_a_helper_that_takes_the_env_is_not_offered_as_its_maker():
    episode(protect(Sized(3)))
    assert "protect" not in ng.load(files()[0]).command()


def test_results_read_as_text():
    episode(ng.guard(Root()))
    assert str(ng.replay(files()[0], Root)).startswith("Reproduced: the env returned NaN in reward")
    assert "\nOrigin: `np.sqrt(self.sign)`" in str(ng.check(Root, max_steps=100))
