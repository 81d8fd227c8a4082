"""Code in which a harmless NaN sits beside the guilty one. Naming the harmless one is the fault."""

import operator

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import nanguard_env as ng

from ...buggy_envs import Small, floats
from ...helpers import episode, files
from ...replay.tiers import slow_except

SECOND = np.array([False, True])


def harmless():
    return np.log(np.float64(-1))


def guilty():
    return np.sqrt(np.float64(-1))


def both():
    return np.array([harmless(), guilty()])


def after(write):
    """What is left in the second element of an array of placeholders."""
    values = np.full(2, np.nan)
    write(values)
    return values[1]


def through_flat(values):
    values.flat[1] = guilty()


def swapped(values):
    values[0], values[1] = harmless(), guilty()


def kept_by_where():
    values = np.array([1.0, guilty()])
    np.add(harmless(), 1, out=values, where=~SECOND)
    return values[1]


def sorted_in_place():
    values = np.array([guilty(), 1.0])
    values.sort()
    return values[1]


def crossed():
    return np.array([[1.0, harmless()], [guilty(), 1.0]])


def store(values, key, new):
    values[key] = new


def two_rows():
    rows = np.zeros((2, 2))
    rows[0], rows[1] = harmless(), guilty()
    return rows[1, 0]


def by_labels():
    table = pd.DataFrame({"old": [1.0, 2.0]}, ["a", "b"])
    table["new"] = pd.Series(both(), ["b", "a"])
    return table.loc["a", "new"]


def beside_a_sentinel():
    best = np.inf
    return np.minimum(best, -np.exp(np.sqrt(np.float64(1e8))))


NAMED = {
    "copyto": lambda: after(lambda v: np.copyto(v, guilty())),
    "copyto an array": lambda: after(lambda v: np.copyto(v, both())),
    "copyto where": lambda: after(lambda v: np.copyto(v, guilty(), where=SECOND)),
    "fill": lambda: after(lambda v: v.fill(guilty())),
    "out": lambda: after(lambda v: np.add(guilty(), 1, out=v)),
    "out by position": lambda: after(lambda v: np.add(guilty(), 1, v)),
    "out where": kept_by_where,
    "flat": lambda: after(through_flat),
    "sort": sorted_in_place,
    "sum where": lambda: np.sum(both(), where=SECOND),
    "mean where": lambda: both().mean(where=[False, True]),
    "reduce where": lambda: np.add.reduce(both(), where=SECOND),
    "masked sum": lambda: np.ma.array(both(), mask=~SECOND).sum(),
    "masked, then doubled": lambda: np.sum(np.ma.array(both(), mask=~SECOND) * 2),
    "filled": lambda: np.ma.array(both(), mask=~SECOND).filled(0).sum(),
    "compressed": lambda: np.ma.array(both(), mask=~SECOND).compressed()[0],
    "minimum": beside_a_sentinel,
    "roll": lambda: np.roll(both(), 1)[0],
    "take": lambda: np.take(both(), [1, 0])[0],
    "store by index": lambda: after(lambda v: store(v, [1, 0], both()[::-1])),
    "store backwards": lambda: after(lambda v: store(v, slice(None, None, -1), both()[::-1])),
    "a list as an operand": lambda: np.add([harmless(), guilty()], 1.0)[1],
    "where with lists": lambda: np.where(SECOND, [harmless(), guilty()], 0.0)[1],
    "columns": lambda: pd.DataFrame({"a": crossed()[0], "b": crossed()[1]}).b[0],
    "a transposed table": lambda: pd.DataFrame(crossed()).T.iloc[0, 1],
    "tables that line up": lambda: (pd.DataFrame(crossed()) - pd.Series([1.0, 2.0])).iloc[1, 0],
}
MAYBE_UNKNOWN = {
    "put": lambda: after(lambda v: np.put(v, 1, guilty())),
    "putmask": lambda: after(lambda v: np.putmask(v, SECOND, guilty())),
    "place": lambda: after(lambda v: np.place(v, SECOND, guilty())),
    "setitem": lambda: after(lambda v: operator.setitem(v, 1, guilty())),
    "two stores": lambda: after(swapped),
    "two rows": two_rows,
    "fillna": lambda: pd.Series([harmless(), 1.0]).fillna(guilty())[0],
    "a column by its labels": by_labels,
    "the order in memory": lambda: crossed().T.ravel(order="K").copy()[2],
    "alignment": lambda: (pd.Series(both(), ["b", "a"]) + pd.Series([1.0, 2.0], ["a", "b"]))["a"],
    "list where": lambda: np.sum([harmless(), guilty()], where=SECOND),
    "masked average": lambda: np.ma.average(np.ma.array(both(), mask=~SECOND)),
    "masked_where": lambda: np.ma.masked_where(~SECOND, both()).sum(),
    "all masked": lambda: float(np.ma.masked_invalid([guilty()]).mean()),
    "Series.where": lambda: pd.Series(both()).where(~SECOND, guilty()).iloc[1],
}


def origin_of(reward):
    class Env(Small):
        def start(self):
            pass

        def act(self, action):
            return reward() if self.t == 2 else 0.0

        def observe(self):
            return floats(0, 0)

    episode(ng.guard(Env()))
    return ng.replay(files()[0], Env).origin


@pytest.mark.parametrize(
    "name", slow_except([*NAMED, *MAYBE_UNKNOWN], *[*NAMED, *MAYBE_UNKNOWN][::4])
)
def test_an_origin_is_right_or_unknown(name):
    origin = origin_of({**NAMED, **MAYBE_UNKNOWN}[name])
    is_unknown = (origin.kind, origin.line) == ("unknown", None)
    assert "np.sqrt" in (origin.source or "") or (is_unknown and name in MAYBE_UNKNOWN), origin


@pytest.mark.parametrize(
    "reward",
    [
        lambda: (pd.Series([harmless()], ["a"]) + pd.Series([1.0], ["b"]))["b"],
        lambda: np.corrcoef([[harmless(), 1.0], [1.0, 1.0], [1.0, 2.0]])[1, 2],
        lambda: np.vectorize(np.arccos)(np.array([harmless(), 2.0]))[1],
    ],
)
def test_what_a_function_has_made_is_not_blamed_on_a_nan_that_it_was_given(reward):
    assert origin_of(reward).kind == "unknown"


def test_of_a_large_input_it_shows_the_elements_that_matter():
    depths = np.arange(1.0, 601).reshape(200, 3)
    depths[137, 2] = -4
    assert origin_of(lambda: np.sqrt(depths).sum()).inputs == {"depths[137, 2]": "-4"}


def test_of_a_large_input_to_a_reduction_it_shows_the_extremes():
    sizes = np.ones(100)
    sizes[[40, 70]] = 1e200, 2e200
    shown = origin_of(lambda: np.prod(sizes)).inputs
    assert shown == {"sizes": "100 values, from 1 at [0] to 2e+200 at [70]"}


def test_an_env_with_getattr_is_traced():
    class Settings:
        def __getattr__(self, name):
            return {"gain": 2.0}[name]

    class Simulator:
        settings = Settings()

        def advance(self, action):
            return np.sqrt(action * self.settings.gain)

    class Adapter(gym.Env):
        observation_space = action_space = gym.spaces.Box(-9, 9, (1,))

        def __init__(self):
            self.simulator = Simulator()

        def __getattr__(self, name):
            return getattr(self.simulator, name)

        def reset(self, *, seed=None, options=None):
            return floats(0), {}

        def step(self, action):
            return self.advance(action), 0.0, True, False, {}

    origin = ng.check(Adapter, max_steps=200).findings[0].origin
    assert origin.operation == "np.sqrt(action * self.settings.gain)"
