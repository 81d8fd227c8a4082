import argparse
import threading

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nanguard_env.capture.arguments import is_stored, stored
from nanguard_env.incidents.tags import OBJECT
from nanguard_env.replay.rebuild.arguments import revived

CELLS = [st.floats(), st.integers(-9, 9), st.booleans(), st.text(max_size=3)]
COLUMNS = st.one_of(st.lists(cell, min_size=3, max_size=3) for cell in CELLS)
DAYS = pd.date_range("2020-01-01", periods=3, name="day")
INDEXES = [None, [5, 2, 9], list("abc"), DAYS, DAYS.tz_localize("Europe/Oslo")]


@given(st.dictionaries(st.text(max_size=3), COLUMNS, min_size=1), st.sampled_from(INDEXES))
def test_a_table_comes_back_as_it_was(columns, index):
    table = pd.DataFrame(columns, index)
    pd.testing.assert_frame_equal(revived(stored(table), None), table, check_freq=False)
    series = table.iloc[:, 0]
    pd.testing.assert_series_equal(revived(stored(series), None), series, check_freq=False)


def test_a_config_keeps_what_a_file_can_hold_but_no_secret():
    config = argparse.Namespace(rate=0.5, lock=threading.Lock(), broker={"api_key": "x"})
    assert revived(stored(config), lambda _: argparse.Namespace) == argparse.Namespace(rate=0.5)


@pytest.mark.parametrize(
    "large", [np.zeros(200_000), pd.Series(np.zeros(200_000)), "x" * 2_000_000]
)
def test_a_large_argument_is_left_out(large):
    assert not is_stored(stored(large))


def test_a_file_cannot_have_an_object_of_any_class_made():
    forged = {OBJECT: {}, "fields": {}}
    assert revived(forged, lambda _: threading.Thread) == forged
