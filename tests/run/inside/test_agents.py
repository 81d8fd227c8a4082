"""PettingZoo's envs, whose wrappers and callers read the env's own attributes."""

import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from pettingzoo.classic import rps_v2, tictactoe_v3
from pettingzoo.test import api_test, parallel_api_test
from pettingzoo.utils import OrderEnforcingWrapper, aec_to_parallel, parallel_to_aec

import nanguard_env as ng

from ...helpers import NAN, bad, files, incidents, said
from ...multi_agent_envs import Pair, TurnTaking
from .helpers import summary, unguarded

FAULTS = {
    "a glitch": {3: bad()},
    "a bad reward": {3: {"reward": NAN}},
    "a lasting fault": {t: bad() | {"reward": NAN} for t in range(3, 11)},
    "a bad reset": {0: bad() | {"in_episodes": [1]}},
}


def seeded_action(env, agent, turn, mask=None):
    env.action_space(agent).seed(turn)
    sampled = env.action_space(agent).sample(mask)
    return sampled if np.ndim(sampled) == 0 else np.zeros_like(sampled)


def turns(env):
    env.reset(seed=0)
    played = []
    for agent in env.agent_iter(100):
        played.append((agent, *(last := env.last())[:4]))
        mask = last[0]["action_mask"] if isinstance(last[0], dict) else None
        env.step(None if last[2] or last[3] else seeded_action(env, agent, len(played), mask))
    return played


def rounds(env):
    played = [env.reset(seed=0)[:1]]
    while env.agents:
        played.append(env.step({a: seeded_action(env, a, len(played)) for a in env.agents})[:4])
    return played


class Noisy(TurnTaking):
    def reset(self, seed=None, options=None):
        self.noise = np.random.default_rng(seed)
        super().reset(seed, options)

    def observe(self, agent):
        return super().observe(agent) + self.noise.random(3, np.float32)


@pytest.mark.parametrize(
    ("make", "play", "name"),
    [
        (tictactoe_v3.env, turns, "raw_env"),
        (rps_v2.parallel_env, rounds, "raw_env"),
        (Noisy, turns, "Noisy"),
        (lambda: parallel_to_aec(Pair()), turns, "Pair"),
    ],
)
def test_a_healthy_game_is_the_same_and_is_guarded_once(make, play, name):
    with unguarded():
        bare = play(make())
    with said() as messages:
        assert data_equivalence(play(make()), bare, exact=True)
    assert (messages, files()) == ([], [])
    assert f"Guarded envs: {name}.\n" in summary()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("kind", "play", "wrap"),
    [(Pair, rounds, lambda env: env), (TurnTaking, turns, OrderEnforcingWrapper)],
)
def test_a_fault_comes_out_as_it_does_from_guard(kind, play, wrap, fault):
    with unguarded():
        assert "nan" in str(play(wrap(kind(FAULTS[fault]))))
        expected = play(ng.guard(kind(FAULTS[fault]), record_dir=None))
    env = wrap(kind(FAULTS[fault]))
    assert data_equivalence(play(env), expected, exact=True) and "nan" not in str(expected)
    assert env.agents == [] and ng.replay(incidents()[0], kind(FAULTS[fault])).reproduced
    assert "nan" not in str(play(env))


class Rounds(TurnTaking):
    """As PettingZoo builds its parallel envs."""

    metadata = TurnTaking.metadata | {"is_parallelizable": True}

    def reset(self, seed=None, options=None):
        super().reset(seed, options)
        self.agent_selection = "a"

    def step(self, action):
        super().step(action)
        self.truncations = dict.fromkeys(self.agents, False)


@pytest.mark.parametrize("first", [2, 3])
def test_a_cut_beneath_a_converter_to_rounds_ends_the_episode(first):
    script = {t: bad() for t in range(first, 11)}
    env = aec_to_parallel(OrderEnforcingWrapper(Rounds(script)))
    played = rounds(env)
    assert "nan" not in str(played) and all(played[-1][3].values()) and len(played) == first + 3
    assert "episodes cut short: 1." in summary() and "Guarded envs: Rounds.\n" in summary()
    assert ng.replay(incidents()[0]).reproduced


def test_pettingzoos_own_checks_pass_through_faults():
    parallel_api_test(Pair(FAULTS["a lasting fault"]), 30)
    api_test(TurnTaking(FAULTS["a glitch"]), 30)
    assert "episodes cut short" in summary()


def test_an_illegal_move_ends_the_game_as_it_would():
    env = tictactoe_v3.env()
    env.reset()
    for action in (0, 0, None, None):
        env.step(action)
    assert env.agents == [] and "Not guarded" not in summary()
