import warnings

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nanguard_env.faults.masks import _MaskRule
from nanguard_env.faults.numbers import NumbersCheck
from nanguard_env.options import Options
from nanguard_env.values.bits import bit_test
from nanguard_env.values.packed import unpack

DTYPES = ["f2", "f4", "f8", ">f4", ">f8", "?", "u1", "i2", "i4", "i8", "u8"]
LAYOUTS = {
    "plain": lambda array: array,
    "strided": lambda array: np.repeat(array, 2, axis=-1)[..., ::2],
    "reversed": lambda array: array[::-1].copy()[::-1],
    "fortran": np.asfortranarray,
    "list": np.ndarray.tolist,
}


@settings(max_examples=1500)
@given(
    st.sampled_from(DTYPES).map(np.dtype),
    st.sampled_from([(1,), (17,), (3, 5), (400,), (401,), (40, 50)]),
    st.sampled_from(sorted(LAYOUTS)),
    st.sampled_from([1e-30, 0.011, 1.0, 300.0, 1e4, 1e10, 1e38, np.inf]) | st.floats(1e-3, 1e12),
    st.data(),
)
def test_the_screen_and_the_careful_path_agree(dtype, shape, layout, limit, data):
    array = np.zeros(shape, dtype)
    for _ in range(data.draw(st.integers(0, 2))):
        raw = st.binary(min_size=dtype.itemsize, max_size=dtype.itemsize)  # signalling NaNs, too
        near = st.sampled_from([-1.001, -1, 0.7, 0.999, 1, 1.001]).map(lambda k: k * limit)
        value = arrays.from_dtype(dtype)
        if dtype.kind == "f":
            value |= near | raw.map(lambda b: np.frombuffer(b, dtype)[0])
        with np.errstate(all="ignore"):
            array.flat[data.draw(st.integers(0, array.size - 1))] = data.draw(value)
    ceiling = min(limit, float(np.finfo(np.float32).max))
    with np.errstate(all="ignore"):
        healthy = all(abs(float(value)) <= ceiling for value in array[array != 0])
        given_value = LAYOUTS[layout](array)

    check = NumbersCheck(Box(-np.inf, np.inf, shape), "x", Options(max_magnitude=limit))
    with warnings.catch_warnings(), np.errstate(all="raise"):
        warnings.simplefilter("error")
        packed, faults = check.screen(given_value), check.faults(given_value)

    assert (not faults) == healthy
    if packed is not None:
        assert healthy
        np.testing.assert_array_equal(unpack(packed), array)
    elif limit >= 1:  # the screen is of use: it lets all through that is well within the limit
        assert not healthy or np.abs(array.astype(float)).max() > min(ceiling, 250) / 3


@settings(max_examples=600)
@given(
    st.lists(st.sampled_from([one for one in DTYPES if ">" not in one]), min_size=1, max_size=3),
    st.sampled_from([0.0, 1e-30, 1.0, 255.0, 300.0, 1e10, 3e38]) | st.floats(0, 1e12),
    st.data(),
)
def test_the_test_of_bits_passes_only_what_is_within_its_limit(names, limit, data):
    parts = []
    for dtype in map(np.dtype, names):
        parts.append(np.zeros(3, dtype))
        value = arrays.from_dtype(dtype)
        if dtype.kind == "f":
            value |= st.sampled_from([-1.001, -1, 0.999, 1]).map(lambda k: k * limit)
        with np.errstate(all="ignore"):
            parts[-1][data.draw(st.integers(0, 2))] = data.draw(value)
    magnitudes, carry, alarms = bit_test((part.dtype, 3, limit) for part in parts)
    bits = int.from_bytes(b"".join(part.tobytes() for part in parts), "little")
    values = [value for part in parts for value in part.tolist()]
    is_within = all(abs(value) <= limit for value in values)
    if not ((bits & magnitudes) + carry) & alarms:
        assert is_within
    else:  # of integers, it may also doubt those that are negative or over half the limit
        doubted = [v for v in values if isinstance(v, int) and not 0 <= v <= min(limit / 2, 127)]
        assert doubted or not is_within


ACTED = [Discrete(4), MultiDiscrete([1, 3]), MultiBinary(2), Tuple([Discrete(2)] * 2)]
ACTED += [Dict(a=Discrete(3), b=Discrete(1)), Box(0, 1, (2,))]
FORMS = [
    list,
    tuple,
    lambda flags: list(np.array(flags)),
    lambda flags: [flags[:2], flags[2:]],
    lambda flags: (np.array(flags[:1]), np.array(flags[1:])),
    lambda flags: {"a": np.array(flags[:3]), "b": flags[3:]},
    lambda flags: np.array(flags)[None],
    *(lambda flags, dtype=dtype: np.array(flags).astype(dtype) for dtype in DTYPES),
]


@settings(max_examples=1000)
@given(
    st.sampled_from(ACTED),
    st.lists(st.sampled_from([0, 0, False, 1, 256, -1, 0.5, -0.0, np.nan, np.inf]), max_size=5),
    st.sampled_from(FORMS),
    st.booleans(),
)
def test_the_screen_of_a_mask_passes_only_what_the_careful_look_does(acted, flags, form, exact):
    with np.errstate(all="ignore"):
        rule, mask = _MaskRule(acted), form(flags)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        passes, faults = rule.screen(mask, exact), rule.look_carefully(mask, exact)
    assert not (passes and faults)
    if isinstance(mask, np.ndarray) and mask.size == rule.size:
        assert passes == (not faults) or mask.dtype == np.float16  # whose squares overflow
