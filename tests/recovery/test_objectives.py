"""Rewards that are vectors, as in MO-Gymnasium."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformReward

import nanguard_env as ng
from nanguard_env.cli.main import main

from ..buggy_envs import Small
from ..helpers import NAN, ZERO, Scripted, bad, episode, files, incidents
from ..multi_agent_envs import Pair

AIMS = Box(-1e12, 1e12, (2,))
PAID = {1: {"reward": np.float32([-3, 1e11])}, 2: {"reward": np.float32([2, -1])}}


def two_aims(third):
    env = Scripted({**PAID, 3: third}, length=3)
    env.reward_space = AIMS
    return env


@pytest.mark.parametrize(
    ("third", "options", "paid"),
    [
        ({"reward": np.float32([5, NAN])}, {}, [-3, -1]),
        ({"reward": [5, NAN]}, {"fault_reward": -9}, [-9, -9]),
        ({"reward": NAN}, {}, [-3, -1]),
        ({"reward": np.zeros(3)}, {}, [-3, -1]),
        ({"raises": KeyError()}, {"recover_from": KeyError}, [-3, -1]),
        ({"reward": np.float32([-7, 4]), **bad()}, {}, [-7, -1]),
    ],
)
def test_a_faulty_step_pays_the_worst_of_each_objective(third, options, paid):
    env = ng.guard(two_aims(third), **options)
    first, _, last = (step[1] for step in episode(env))
    assert first is PAID[1]["reward"]
    assert (last.tolist(), ng.stats(env)["faults"]) == (paid, 1)


def test_a_vector_of_one_stays_a_vector():
    env = Scripted({1: {"reward": np.float32([NAN])}}, length=1)
    env.reward_space = Box(-1, 1, (1,))
    assert episode(ng.guard(env))[0][1].tolist() == [0]


def test_a_wrapper_beneath_may_make_it_one_number():
    env = ng.guard(TransformReward(two_aims({"reward": [1, NAN]}), lambda reward: reward[1]))
    assert [step[1] for step in episode(env)][1:] == [-1, -1]


def test_an_agent_may_be_paid_a_vector():
    bare = Pair({**PAID, 3: {"reward": [NAN, 0]}})
    bare.reward_space = lambda agent: AIMS
    env = ng.guard(bare)
    env.reset()
    assert [env.step({"a": 0, "b": ZERO})[1] for _ in range(3)][-1]["b"].tolist() == [-3, -1]


class Thrifty(Small):
    reward_space = AIMS

    def start(self):
        pass

    def observe(self):
        return ZERO

    def act(self, action):
        return np.array([1.0, np.sqrt(3.0 - self.t)])


def test_check_replay_and_report_take_it():
    (finding,) = ng.check(Thrifty, max_steps=100).findings
    assert (finding.fault.element, finding.origin.operation) == (
        "reward[1]",
        "np.sqrt(3.0 - self.t)",
    )
    assert np.isnan(incidents()[0].reward[1])
    assert [main(arguments) for arguments in (["show", str(files()[0])], ["report"])] == [0, 0]
