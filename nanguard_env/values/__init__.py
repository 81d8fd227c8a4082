"""Values, whatever their space: as arrays of numbers, and as packed copies."""

from .arrays import (
    FLOAT_ERRORS,
    as_numbers,
    describe,
    number_or_nan,
    quietly,
    total_or_nan,
    unmasked,
    vdot,
    widen,
)
from .forms import footprint
from .packed import NONE, Form, Packed, Unstored, is_whole, join, pack, plain_key, size, unpack
from .series import Series
from .tensors import Keys, is_torch
