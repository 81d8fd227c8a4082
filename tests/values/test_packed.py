from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nanguard_env.values.packed import is_whole, pack, size, unpack

DTYPES = arrays.boolean_dtypes() | arrays.integer_dtypes() | arrays.floating_dtypes()
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.just(Path("a", "b"))
    | arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0))
    | st.sampled_from(["f4", "i8", "?"]).map(np.dtype).flatmap(arrays.from_dtype),
    lambda inner: (
        st.lists(inner)
        | st.lists(inner).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=8,
)


@given(VALUES)
def test_a_value_comes_back_as_it_was(value):
    form, data = packed = pack(value)
    assert repr(unpack(packed)) == repr(value)
    assert size(form) == len(data)
    assert is_whole(form)


def test_what_only_pickle_could_hold_is_marked():
    loop = []
    loop.append(loop)
    for value in ({"f": print}, [object()], loop):
        assert not is_whole(pack(value)[0])


NUMBERS = st.booleans() | st.integers(-(2**62), 2**70) | st.floats()
NUMBERS |= st.floats(width=32).map(np.float32) | st.integers(-9, 9).map(np.int64)


@given(st.lists(NUMBERS, min_size=1).map(lambda items: [*items, np.float64(1), np.True_]))
def test_mixed_numbers_are_packed_at_once_as_each_would_be(items):
    forms, datas = zip(*map(pack, items), strict=True)
    assert pack(items) == (("list", forms), b"".join(datas))
