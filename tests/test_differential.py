"""A healthy env gives the same values and errors guarded as bare, with no warning and no file."""

import gymnasium as gym
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from .differential import as_arrays, assert_no_difference, setups

MODES = [{"autoreset_mode": mode} for mode in getattr(gym.vector, "AutoresetMode", ())]
MODES = MODES if hasattr(gym.vector, "AutoresetMode") else [{}]


@settings(max_examples=200)
@given(setups(), st.booleans())
def test_one_env(setup, resets_first):
    def play(guard):
        env = guard(setup.make())
        env.set_wrapper_attr("level", 3)
        if resets_first or "order" not in setup.beneath:
            yield env.reset(seed=0)
        for action in setup.actions(setup.acted):
            yield (result := env.step(action))
            if result[2] or result[3]:
                yield env.reset()
        yield as_arrays(env.get_wrapper_attr("received"))

    assert_no_difference(play, setup.guard)


def compare_batches(setup, kind, mode, whole):
    def play(guard):
        envs = kind([setup.make if whole else lambda: guard(setup.make())] * 2, **mode)
        try:
            envs = guard(envs) if whole else envs
            envs.set_attr("level", [3, 4])
            yield envs.reset(seed=0)
            for actions in setup.actions(gym.vector.utils.batch_space(setup.acted, 2)):
                yield (result := envs.step(actions))
                if (ended := result[2] | result[3]).any() and "DISABLED" in str(mode):
                    yield envs.reset(options={"reset_mask": ended})
            yield as_arrays(envs.get_attr("received"))
        finally:
            envs.close()

    assert_no_difference(play, setup.guard)


@pytest.mark.slow
@settings(max_examples=150)
@given(setups(), st.sampled_from(MODES), st.booleans())
def test_a_sync_vector_env(setup, mode, whole):
    compare_batches(setup, gym.vector.SyncVectorEnv, mode, whole)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True], ids=["each sub-env", "the whole batch"])
@settings(max_examples=6)
@given(setup=setups(), mode=st.sampled_from(MODES))
def test_an_async_vector_env(setup, mode, whole):
    compare_batches(setup, gym.vector.AsyncVectorEnv, {**mode, "shared_memory": False}, whole)
