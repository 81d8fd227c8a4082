import random
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nanguard_env as ng
from nanguard_env.capture.global_generators import GLOBALS, state_of
from nanguard_env.incidents import replay_data
from nanguard_env.values import pack

from ..helpers import NAN, ZERO, Scripted, files
from ..replay.tiers import slow_except

DRAWS = {
    "normal": np.random.randn,  # every other one is the spare, which does not move the position
    "uniform": np.random.rand,
    "many": lambda: np.random.rand(400)[0],
    "gauss": lambda: random.gauss(0, 1),
    "bits": lambda: random.getrandbits(20_000) % 7,
    "random": random.random,
}
STATES = {"numpy.random": lambda: np.random.get_state(legacy=False), "random": random.getstate}


@given(st.lists(st.sampled_from(sorted(DRAWS)), max_size=12))
def test_a_snapshot_is_read_from_memory_and_keeps_the_state_of_its_time(draws):
    taken = []
    for draw in draws:
        DRAWS[draw]()
        taken += [(name, GLOBALS[name].snapshot(), state()) for name, state in STATES.items()]
    for name, snapshot, state in taken:
        assert snapshot[1] is not None  # or it would be the slow kind
        assert pack(state_of(name, *snapshot)) == pack(state)


class Drawing(Scripted):
    def __init__(self, draw, fault_at=250):
        super().__init__(length=300)
        self.draw, self.fault_at = DRAWS[draw], fault_at

    def _result(self):
        observation, _, *rest = super()._result()
        return observation + self.draw(), NAN if self.t == self.fault_at else 0.0, *rest


def replays(make, envs, between_steps=lambda step: None):
    guarded = [ng.guard(make()) for _ in range(envs)]
    for env in guarded:
        env.reset()
    for step in range(250):
        for env in guarded:
            between_steps(step)
            env.step(ZERO)
    return [ng.replay(path, make, locate=False).outcome for path in files()]


@pytest.mark.parametrize("draw", slow_except(DRAWS, "normal"))
def test_four_envs_that_share_a_generator_replay_exactly(draw):
    assert replays(lambda: Drawing(draw), 4) == ["reproduced"] * 4


@pytest.mark.parametrize(
    "other",
    [
        lambda step: np.random.seed(0),  # back to where it was before the env's last step
        lambda step: step < 180 and np.random.randn(),
        lambda step: step % 7 == 0 and np.random.randn(),
    ],
    ids=["reseeds", "stops", "now and then"],
)
def test_whatever_others_do_to_it_between_steps(other):
    assert replays(lambda: Drawing("normal"), 1, other) == ["reproduced"]


def test_another_bit_generator_replays_too():
    original = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        assert replays(lambda: Drawing("normal"), 2) == ["reproduced"] * 2
    finally:
        np.random.set_bit_generator(original)


@pytest.mark.slow
def test_snapshots_stay_within_the_limit_in_memory_and_in_a_file():
    envs = [ng.guard(Drawing("many", None), max_history_mb=2) for _ in range(2)]
    tracemalloc.start()
    for episode in range(8):
        envs[0].unwrapped.fault_at = 250 if episode == 7 else None
        peak = tracemalloc.get_traced_memory()[1]
        for env in envs:
            env.reset()
        for _ in range(300):
            for env in envs:
                env.step(ZERO)
    tracemalloc.stop()
    assert peak < 2 * 2e6
    assert files()[0].stat().st_size < 2e6


def test_it_stops_keeping_snapshots_when_others_stop_drawing():
    def marks(others_stop_at):
        env = ng.guard(Drawing("normal", 290), record_dir=str(others_stop_at))
        env.reset()
        for step in range(290):
            np.random.rand(int(step < others_stop_at))
            env.step(ZERO)
        return len(replay_data(ng.load(files(str(others_stop_at))[0]))[1].marks)

    assert marks(0) < 5
    assert 150 < marks(150) < 190 < marks(290)
