"""Values, whatever their space: as arrays of numbers, and as packed copies."""

from .arrays import (
    FLOAT_ERRORS,
    as_numbers,
    describe,
    number_or_nan,
    quietly,
    total_or_nan,
    vdot,
    widen,
)
from .forms import footprint
from .held import Held, Ring
from .packed import NONE, Form, Packed, Unstored, is_whole, join, pack, plain_key, size, unpack
from .reading import Reader, layout_of
from .series import Series
from .tensors import (
    beside,
    is_array,
    is_tensor,
    is_torch,
    library_of,
    mapped,
    on_host,
    parts_of,
    rebuilt,
    restored,
    writable,
    zero_if_bad,
)
