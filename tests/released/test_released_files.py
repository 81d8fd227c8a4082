"""Files that a release wrote open whole in every later one. They are never written again."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import nanguard_env as ng
from nanguard_env.incidents import private
from nanguard_env.incidents.format import VERSION

from ..helpers import NAN, incidents
from .envs import Drain
from .write import RUNS, shown

IMPOSSIBLE = {"batch": "guard each sub-env", "learner": "the fault was in the learner"}
FOLDERS = [Path(__file__).with_name(f"version_{n}") for n in range(1, VERSION + 1)]
FILES = [path for folder in FOLDERS for path in sorted(folder.glob("*.npz"))]


@pytest.fixture(autouse=True)
def on_the_machine_that_recorded_them():
    for file in (file for folder in FOLDERS for file in folder.glob("*.private")):
        private.keep(file.stem, file.read_bytes())


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.stem}")


def test_every_version_has_its_files():
    assert all(len(list(folder.glob("*.npz"))) >= 7 for folder in FOLDERS)
    assert {path.stem for path in FOLDERS[-1].glob("*.npz")} == set(RUNS)


@each(FILES)
def test_an_incident_opens_whole(path):
    then, now = json.loads(path.with_suffix(".json").read_text()), shown(path)
    assert {key: now[key] for key in then} == then


@each([path for path in FILES if path.stem not in IMPOSSIBLE])
def test_an_incident_replays_to_its_line(path):
    result = ng.replay(path)
    assert result.reproduced, result.message
    assert result.origin.operation == "np.sqrt(np.float64(self.level))"


@each([path for path in FILES if path.stem in IMPOSSIBLE])
def test_an_incident_that_never_replayed_says_why(path):
    result = ng.replay(path)
    assert (result.outcome, IMPOSSIBLE[path.stem] in result.message) == ("impossible", True)


class Floored(Drain):
    def observe(self):
        return np.float32([np.sqrt(np.float64(max(self.level, 0))), self.steps])


@each([folder / "one_env.npz" for folder in FOLDERS])
def test_a_fix_is_known_and_a_used_env_is_none(path):
    assert ng.replay(path, Floored).outcome == "fixed"
    used = Drain()
    used.reset(seed=0)
    used.level = 1000.0
    assert ng.replay(path, used).outcome != "fixed"


@each([path for folder in FOLDERS for path in sorted(folder.glob("*_spec.json"))])
def test_a_saved_spec_makes_the_same_guard(path):
    env = gym.make(EnvSpec.from_json(path.read_text()))
    assert env.action_space == gym.spaces.Box(-1, 1, (1,), np.float32)
    env.reset(seed=0)
    env.step([1.0])
    assert env.unwrapped.last_u == 2
    env.unwrapped.m = NAN
    assert env.step([1.0])[4]["nanguard"]["bridged"] == 1
    (incident,) = incidents()
    assert incident.options["fault_reward"] == -3
    assert incident.options["recover_from"] == ["builtins.KeyError"]
