"""Files that a release wrote open whole in every later one. They are never written again."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import nanguard_env as ng

from ..helpers import NAN, incidents
from .write import RUNS, shown

FOLDER = Path(__file__).with_name("version_1")
IMPOSSIBLE = {"batch": "guard each sub-env", "learner": "the fault was in the learner"}


@pytest.mark.parametrize("name", RUNS)
def test_an_incident_opens_whole(name):
    then, now = json.loads((FOLDER / f"{name}.json").read_text()), shown(FOLDER / f"{name}.npz")
    assert {key: now[key] for key in then} == then


@pytest.mark.parametrize("name", [name for name in RUNS if name not in IMPOSSIBLE])
def test_an_incident_replays_to_its_line(name):
    result = ng.replay(FOLDER / f"{name}.npz")
    assert result.reproduced, result.message
    assert result.origin.operation == "np.sqrt(np.float64(self.level))"


@pytest.mark.parametrize("name", IMPOSSIBLE)
def test_an_incident_that_never_replayed_says_why(name):
    result = ng.replay(FOLDER / f"{name}.npz")
    assert (result.outcome, IMPOSSIBLE[name] in result.message) == ("impossible", True)


@pytest.mark.parametrize("name", ["guarded_spec", "registered_spec"])
def test_a_saved_spec_makes_the_same_guard(name):
    env = gym.make(EnvSpec.from_json((FOLDER / f"{name}.json").read_text()))
    assert env.action_space == gym.spaces.Box(-1, 1, (1,), np.float32)
    env.reset(seed=0)
    env.step([1.0])
    assert env.unwrapped.last_u == 2
    env.unwrapped.m = NAN
    assert env.step([1.0])[4]["nanguard"]["response"] == "bridged"
    (incident,) = incidents()
    assert incident.options["fault_reward"] == -3
    assert incident.options["recover_from"] == ["builtins.KeyError"]
