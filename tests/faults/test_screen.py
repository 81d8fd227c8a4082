import warnings

import numpy as np
from gymnasium.spaces import Box
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nanguard_env.faults.numbers import NumbersCheck
from nanguard_env.options import Options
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
