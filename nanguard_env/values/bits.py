"""Testing the sizes of a few numbers at once, as one integer made of their bytes."""

import functools
from collections.abc import Iterable

import numpy as np

Run = tuple[np.dtype, int, float]
"""So many little-endian numbers of one dtype in a row, and the size that each may have."""
BitTest = tuple[int, int, int]
"""All are within their limits if `((bits & magnitudes) + carry) & alarms` is 0."""


def bit_test(runs: Iterable[Run]) -> BitTest:
    """The magnitudes, carry and alarms for the bytes of these runs. No limit may be negative.

    Floats order like their bits, so the carry reaches a sign bit exactly where one is too large,
    or is NaN. An integer has no carry, and fails with any high bit, so also if it is negative.
    """
    parts = [[one * count for one in _for_one(dtype, limit)] for dtype, count, limit in runs]
    magnitudes, carry, alarms = (
        int.from_bytes(b"".join(column), "little") for column in zip(*parts, strict=True)
    )
    return magnitudes, carry, alarms


@functools.lru_cache(maxsize=256)
def _for_one(dtype: np.dtype, limit: float) -> list[bytes]:
    width = 8 * dtype.itemsize
    if dtype.kind == "f":
        sign = 1 << width - 1
        test = sign - 1, sign - 1 - _bits_of_largest(dtype, limit), sign
    elif limit >= 2**width:
        test = 0, 0, 0
    else:
        low_bits = min((int(limit) + 1).bit_length() - 1, width - 1)
        high = (1 << width) - (1 << low_bits)
        test = high, 0, high
    return [one.to_bytes(dtype.itemsize, "little") for one in test]


def _bits_of_largest(dtype: np.dtype, limit: float) -> int:
    with np.errstate(all="ignore"):
        nearest = np.array(min(limit, float(np.finfo(dtype).max)), dtype)
    return int.from_bytes(nearest.tobytes(), "little") - (float(nearest) > limit)
