import numpy as np
import pytest
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import nanguard_env as ng

from ..helpers import Scripted

DTYPES = ["f2", "f4", "f8", "i1", "u1", "i2", "i4", "u4", "i8"]


@st.composite
def boxes(draw):
    dtype = np.dtype(draw(st.sampled_from(DTYPES)))
    shape = draw(arrays.array_shapes(min_dims=0, max_dims=2, max_side=3))
    sides = draw(arrays.arrays(dtype, (2, *shape), elements={"allow_nan": False}))
    low, high = np.array(sides.min(axis=0)), np.array(sides.max(axis=0))
    if dtype.kind == "f":
        low[low > 1e30], high[high < -1e30] = -np.inf, np.inf
        low[np.isposinf(low)], high[np.isneginf(high)] = 0, 0
    else:
        low[low > 2**30], high[high < -(2**30)] = 0, 0
    return Box(np.array(np.minimum(low, high)), np.array(np.maximum(low, high)), shape, dtype.type)


@given(boxes(), st.booleans(), st.data())
def test_the_env_gets_an_action_in_its_own_space(box, normalize, data):
    inner = Scripted(action_space=box)
    env = ng.guard(inner, normalize_actions=normalize, record_dir=None)
    action = data.draw(
        arrays.arrays("f8", box.shape, elements=st.floats(-1e4, 1e4) | st.floats(-1, 1))
    )
    env.reset()
    env.step(action)
    (received,) = inner.received
    assert (received.dtype, received.shape) == (box.dtype, box.shape)
    assert np.isfinite(received).all()
    assert box.contains(received)


@given(boxes())
def test_the_ends_land_exactly_on_the_bounds(box):
    clamped = ng.ClampAction(Scripted(action_space=box))
    env, ones = ng.NormalizeAction(clamped), np.ones(box.shape, np.float32)
    np.testing.assert_array_equal(env.action(-ones), clamped.action_space.low)
    np.testing.assert_array_equal(env.action(ones), clamped.action_space.high)


@given(st.floats(-100, 100, width=32), st.floats(0.5, 100, width=32), st.floats(-2, 2, width=32))
def test_the_map_is_affine_whatever_form_the_action_has(low, width, value):
    env = ng.NormalizeAction(Scripted(action_space=Box(low, low + width, (1,))))
    clean = env.action(np.float32([value]))
    assert clean == pytest.approx(low + width * (np.clip(value, -1, 1) + 1) / 2, abs=1e-4)
    for form in ([value], np.float64([value]), value, np.float32([[value]])):
        np.testing.assert_array_equal(env.action(form), clean, strict=True)


@given(
    arrays.arrays(
        "f4", st.sampled_from([1, 17, 200]), elements=st.floats(width=32, allow_nan=False)
    )
)
def test_a_unit_box_gets_its_actions_bit_for_bit_or_clipped(action):
    env = ng.NormalizeAction(Scripted(action_space=Box(-1, 1, action.shape)))
    assert env.action(action).tobytes() == np.clip(action, -1, 1).tobytes()
