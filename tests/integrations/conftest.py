import pytest
import torch
from torch.distributions import Distribution
from torch.utils._python_dispatch import _get_current_dispatch_mode


@pytest.fixture(autouse=True)
def no_trace_left():
    """A test may end in the middle of a trace, which would go on into the next test."""
    yield
    if (tracer := _get_current_dispatch_mode()) is not None:
        tracer.seconds_left = 0
        torch.zeros(1)


@pytest.fixture(autouse=True)
def distributions_are_validated():
    """The first `torch.compile` turns that off for the whole process, which changes the errors."""
    Distribution.set_default_validate_args(True)
