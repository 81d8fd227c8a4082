"""Each inside of NumPy that we use. If an upgrade breaks one, mend libraries/numpy.py."""

import numpy as np

from nanguard_env.libraries.numpy import seeded_with


def test_a_generator_with_no_seed_gets_the_one_that_we_supply():
    with seeded_with([7]):
        first, second = np.random.default_rng(), np.random.default_rng()
    assert first.random() == np.random.default_rng(7).random() != second.random()
