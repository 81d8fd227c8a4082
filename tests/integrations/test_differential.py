import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

from ..differential import FREE, Setup, as_arrays, assert_no_difference, boxes, setups
from ..helpers import UNIT


def compare_batches(setup, kind, whole):
    def play(guard):
        envs = kind([setup.make if whole else lambda: guard(setup.make())] * 2)
        try:
            envs = guard(envs) if whole else envs
            envs.set_attr("level", 3)
            envs.seed(0)
            yield envs.reset()
            for action in setup.actions(setup.acted):
                rows = [action, action]
                yield envs.step(np.array(rows) if hasattr(action, "shape") else rows)
            yield as_arrays(envs.get_attr("received")), envs.get_attr("level")
        finally:
            envs.close()

    assert_no_difference(play, setup.guard)


@pytest.mark.slow
@settings(max_examples=150)
@given(setups(), st.booleans())
def test_a_dummy_vec_env(setup, whole):
    compare_batches(setup, DummyVecEnv, whole)


@pytest.mark.slow
@settings(max_examples=2)
@given(boxes(FREE, [np.float32]), st.booleans())
def test_a_subproc_vec_env(observed, whole):
    compare_batches(Setup(observed, UNIT, True, "float", []), SubprocVecEnv, whole)
