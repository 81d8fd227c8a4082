import pytest


def slow_except(values, *quick):
    """Parameters for a test, of which only these run in the quick tier."""
    assert set(quick) <= set(values)
    return [one if one in quick else pytest.param(one, marks=pytest.mark.slow) for one in values]
