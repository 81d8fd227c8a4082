"""The insides of NumPy that we rely on."""

import contextlib
from typing import Any

import numpy as np

from ..patches import replaced


def seeded_with(entropy: list[int]) -> contextlib.AbstractContextManager[None]:
    """While this lasts, the generators that are made with no seed get these in turn."""
    module: Any = np.random.bit_generator
    left, from_system = list(entropy), module.randbits
    return replaced(module, "randbits", lambda bits: left.pop(0) if left else from_system(bits))
