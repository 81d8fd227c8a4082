import importlib
import pkgutil

import numpy as np
import pytest
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import turn_based_aec_to_parallel

import nanguard_env as ng

from ..helpers import FREE, NAN, ZERO, bad, files
from ..multi_agent_envs import Pair, TurnTaking

TURN_BASED = ["classic.tictactoe", "classic.connect_four", "classic.go"]
TURN_BASED += [
    f"test.example_envs.generated_agents_env_{n}" for n in ("action_mask_info", "cust_agentid")
]
SIMULTANEOUS = [
    "classic.rps",
    "butterfly.pistonball",
    "butterfly.cooperative_pong",
    "butterfly.knights_archers_zombies",
    "sisl.pursuit",
    "test.example_envs.generated_agents_parallel",
]


def family(name):
    """The newest version of an env. Which that is depends on the PettingZoo that Python gets."""
    package, _, stem = f"pettingzoo.{name}".rpartition(".")
    modules = [one.name for one in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    newest = max(module for module in modules if module.startswith(f"{stem}_v"))
    return importlib.import_module(f"{package}.{newest}")


@pytest.mark.parametrize("name", TURN_BASED + SIMULTANEOUS)
def test_api_test(name):
    env = ng.guard(family(name).env())
    api_test(env, num_cycles=10)
    assert (ng.stats(env)["faults"], files()) == (0, [])


@pytest.mark.parametrize("name", SIMULTANEOUS)
def test_parallel_api_test(name):
    env = ng.guard(family(name).parallel_env())
    parallel_api_test(env, num_cycles=20)
    assert (ng.stats(env)["faults"], files()) == (0, [])


@pytest.mark.parametrize(
    "script",
    [{3: bad()}, {3: {"reward": NAN}}, {t: {**bad(), "reward": NAN} for t in range(3, 11)}],
    ids=["glitch", "reward", "cut"],
)
def test_the_api_tests_pass_while_the_guard_repairs(script):
    api_test(ng.guard(TurnTaking(script), fault_budget=None), num_cycles=30)
    parallel_api_test(ng.guard(Pair(script), fault_budget=None), num_cycles=30)


def test_an_agent_that_has_left_is_no_fault():
    env = ng.guard(Pair({2: {"terminated": True}}))
    env.reset()
    while env.agents:
        env.step({agent: 0 if agent == "a" else ZERO for agent in env.agents})
    assert (ng.stats(env)["steps"], ng.stats(env)["faults"]) == (10, 0)


def test_an_incident_of_a_librarys_env_replays_from_the_file_alone():
    env = ng.guard(family("butterfly.pistonball").parallel_env(n_pistons=5), max_magnitude=0.2)
    env.reset(seed=3)
    while not files():
        env.step({agent: np.float32([0.1]) for agent in env.agents})
    result = ng.replay(files()[0], locate=False)
    assert result.reproduced, result.message


def test_a_waiting_players_empty_mask_is_no_fault():
    env = ng.guard(turn_based_aec_to_parallel(family("classic.tictactoe").env()))
    env.reset()
    env.step({"player_1": 4, "player_2": 0})
    assert ng.stats(env)["faults"] == 0


def test_a_live_agent_without_an_observation_is_a_fault():
    class Forgetful(Pair):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return {"a": observations["a"]}, *rest

    env = ng.guard(Forgetful())
    env.reset()
    assert env.step({"a": 0, "b": ZERO})[0]["b"].tolist() == [0, 0, 0]
    assert ng.stats(env)["by_kind"] == {"malformed": 1}


def test_the_state_is_checked_and_replays():
    class Central(Pair):
        state_space = FREE

        def state(self):
            return np.float32([1, 2, NAN if self.members["a"].t else 3])

    env = ng.guard(Central())
    env.reset()
    env.state()
    env.step({"a": 0, "b": ZERO})
    assert env.state().tolist() == [1, 2, 3]
    assert ng.replay(files()[0], Central).reproduced
