import time

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, MultiDiscrete
from pettingzoo.classic import tictactoe_v3

import nanguard_env as ng

from .. import buggy_envs
from ..gymnasium_ids import HEALTHY_IDS
from ..helpers import INF, Scripted, bad, files
from ..multi_agent_envs import Pair, TurnTaking
from ..replay.test_replay import Noisy
from ..replay.tiers import slow_except


@pytest.mark.parametrize(
    "env_id", slow_except(HEALTHY_IDS, "CartPole-v1", "Hopper-v5", "Blackjack-v1")
)
def test_no_fault_in_a_healthy_env(env_id):
    result = ng.check(env_id, max_steps=450)
    assert (result.ok, result.deterministic, files()) == (True, True, [])


@pytest.mark.parametrize(
    ("space", "word"),
    [
        (Box(-INF, INF, (2,)), "unbounded"),
        (Box(-1e6, 1e6, (2,)), "huge"),
        (Box(0, 1, (2,)), "lopsided"),
        (Box(np.float32([-1, 0]), np.float32([1, 0])), "zero width"),
    ],
)
def test_it_reviews_the_action_space(space, word):
    (note,) = ng.check(lambda: Scripted(action_space=space), max_steps=200).notes
    assert word in note


def test_it_reports_ranges_scales_and_values_outside_the_space():
    script = {3: {"observation": np.float32([0, -2e4, 0]), "reward": 5e3}}
    result = ng.check(lambda: Scripted(script, Box(0, 10, (3,))), max_steps=300)
    assert (result.ranges["observation"].low, result.ranges["observation"].high) == (-2e4, 10)
    assert result.ranges["reward"].high == 5e3
    notes = "\n".join(result.notes)
    assert "observation was outside" in notes
    assert "observation[1] reaches 2e+04" in notes
    assert "reward reaches 5e+03" in notes


def test_it_says_when_an_env_will_not_replay():
    result = ng.check(lambda: Noisy("clock", fixed=True), max_steps=300)
    assert not result.deterministic


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: Scripted(action_space=Box(0, INF, (2,))), "action_bounds=(0.0, 2.0)"),
        (lambda: Scripted(length=INF), "TimeLimit(env, 1000)"),
        (buggy_envs.Lidar, "fill={'observation.lidar': {'posinf': "),
        (lambda: Scripted({2: {"raises": np.linalg.LinAlgError()}}), "LinAlgError'])"),
    ],
)
def test_the_recommended_call_runs(make, expected):
    call = ng.check(make, max_steps=2500).recommendation
    assert expected in call
    assert ng.stats(eval(call, {"ng": ng, "gym": gym, "env": make()}))["faults"] == 0


def test_it_is_seeded_and_keeps_to_its_steps():
    runs = [ng.check(Noisy, seed=seed, max_steps=600, record_dir=None) for seed in (1, 1, 2)]
    assert runs[0].ranges == runs[1].ranges != runs[2].ranges
    assert 400 < runs[0].steps <= 600
    assert files() == []


def test_it_keeps_to_its_time():
    class Slow(Scripted):
        def step(self, action):
            time.sleep(0.01)
            return super().step(action)

    assert ng.check(Slow, max_seconds=0.3).steps <= 30


def test_a_finding_is_an_ordinary_incident():
    (finding,) = ng.check(lambda: Scripted({4: bad()}), max_steps=500).findings
    assert files() == [ng.load(finding.incident).path.relative_to(files()[0].absolute().parents[1])]
    assert ng.replay(finding.incident, Scripted({4: bad()})).reproduced


def test_it_obeys_masks_with_several_parts():
    class Masked(Scripted):
        def action_masks(self):
            return [0, 1, 0, 1, 0, 0, 1]

    env = Masked(action_space=MultiDiscrete([3, 4]))
    ng.check(env, max_steps=300)
    assert {tuple(action.tolist()) for action in env.received} == {(1, 0), (1, 3)}


@pytest.mark.parametrize("kind", [Pair, TurnTaking])
def test_it_takes_multi_agent_envs(kind):
    (finding,) = ng.check(lambda: kind({4: bad()}), max_steps=500).findings
    assert (finding.fault.agent, finding.fault.kind) == ("b", "nan")


def test_it_plays_only_legal_moves_in_a_board_game():
    result = ng.check(lambda: tictactoe_v3.env().unwrapped, max_steps=1000)  # illegal ones raise
    assert result.ok
    assert result.ranges["reward"].high == 1


def test_it_keeps_the_options_of_a_guard_that_the_env_has():
    def make(**options):
        return ng.guard(Scripted({2: bad(INF)}), **options)

    fill = {"observation": {"posinf": 9.0}}
    assert not ng.check(make, max_steps=200).ok
    for env in (make(fill=fill), lambda: make(fill=fill)):
        result = ng.check(env, max_steps=200)
        assert (result.ok, result.recommendation) == (True, f"ng.guard(env, fill={fill})")
    assert not ng.check(make(fill=fill), max_steps=200, fill=None).ok
