"""Listening leaves NumPy's warnings and settings as the user had them."""

import warnings
from types import MethodType

import numpy as np
import pytest

from nanguard_env.origin import float_errors


def divide():
    return np.float64(1) / np.zeros(1)


def for_one_call(hear, function):
    return float_errors.call(hear, function, (), {})


def lasting(hear, function):
    float_errors.start(method := MethodType(lambda hear, *error: hear(*error), hear))
    try:
        return function()
    finally:
        float_errors.stop(method)


@pytest.fixture(params=[for_one_call, lasting])
def listened(request):
    heard = []
    with np.errstate(all="warn", call=None):
        yield lambda function: request.param(lambda text, _: heard.append(text), function), heard


def test_the_warning_is_numpys_own(listened):
    run, heard = listened
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        before = np.geterr(), np.geterrcall()
        divide()
        run(divide)
    bare, ours = ((str(w.message), w.category, w.filename, w.lineno) for w in caught)
    assert (ours, heard) == (bare, [bare[0]])
    assert (np.geterr(), np.geterrcall()) == before


def test_an_error_that_raises_or_is_ignored_stays_so(listened):
    run, heard = listened
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        run(divide)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with np.errstate(divide="ignore"):
            run(divide)
        assert heard == []
        with pytest.raises(RuntimeWarning):
            run(divide)


def test_the_users_own_handler_is_called(listened):
    calls = []
    with np.errstate(divide="call", call=lambda *error: calls.append(error)):
        listened[0](divide)
    assert len(calls) == 1


def test_a_seterr_within_it_lasts(listened):
    listened[0](lambda: np.seterr(over="raise"))
    assert (np.geterr()["over"], np.geterr()["divide"]) == ("raise", "warn")
