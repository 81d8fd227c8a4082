"""Each element is followed to the line that made it, or else its source is unknown."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

from nanguard_env.origin.python.tracer import Tracer
from nanguard_env.user_code import UserCode

from ...buggy_envs import Small
from ...replay.tiers import slow_except

MAKERS = {2: "np.log(minus)", 3: "np.sqrt(minus)"}


def table(cells):
    """1 stays, and 2 and 3 become a NaN from one line each."""
    minus = np.float64(-1)
    values = np.ones(cells.shape)
    values[cells == 2] = np.log(minus)
    values[cells == 3] = np.sqrt(minus)
    return values


def stored(a, key, b):
    values = a.copy()
    values[key] = b
    return values


AXES, FLAT = (0, 1), (0, 1, None)
JOINS = np.hstack, np.vstack, np.dstack, np.column_stack, np.array
TURNS = np.flip, np.fliplr, np.flipud, np.rot90, np.transpose, np.asfortranarray, np.atleast_3d
FOLLOWED = [
    *(lambda a, b, axis=axis: np.stack([a, b], axis=axis) for axis in range(3)),
    *(lambda a, b, axis=axis: np.concatenate((a, b), axis=axis) for axis in FLAT),
    *(lambda a, b, axis=axis: np.append(a, b, axis) for axis in FLAT),
    *(lambda a, b, axis=axis: np.repeat(a, 2, axis) for axis in FLAT),
    *(lambda a, b, axis=axis: np.roll(a, 1, axis) for axis in FLAT),
    *(lambda a, b, order=order: a.flatten(order) for order in "CF"),
    *(lambda a, b, order=order: a.T.reshape(-1, order=order) for order in "CF"),
    *(lambda a, b, order=order: np.array([a.T, b.T], order=order) for order in "CF"),
    *(lambda a, b, join=join: join([a, b]) for join in JOINS),
    *(lambda a, b, turn=turn: turn(a).copy() for turn in TURNS),
    lambda a, b: np.block([[a, b], [b, a]]),
    lambda a, b: np.tile(a, (1, 2)),
    lambda a, b: np.insert(a, 1, b[0], axis=0),
    lambda a, b: np.delete(a, 0, axis=1),
    lambda a, b: np.moveaxis(np.array([a, b]), 0, -1).copy(),
    lambda a, b: np.ascontiguousarray(a.T, dtype=np.float16),
    lambda a, b: np.hsplit(np.hstack([a, b]), 2)[1],
    lambda a, b: stored(a, np.s_[::-1, ::-1], b),
    lambda a, b: stored(a, np.s_[:, [1, 0]], b[:, :2]),
    lambda a, b: pd.DataFrame({"x": a[0], "y": b[0]}).to_numpy(),
    lambda a, b: pd.concat([pd.DataFrame(a), pd.DataFrame(b)], axis=1).T.values,
]
OTHERS = [
    *(lambda a, b, o=o, k=k: np.ravel(a[::k].T, o).copy() for o, k in product("AK", (1, -1))),
    *(lambda a, b, axis=axis: np.take_along_axis(a, np.ones_like(a, int), axis) for axis in AXES),
    lambda a, b: np.c_[a, b],
    lambda a, b: np.r_[a.T, b.T],
    lambda a, b: np.resize(a.T, (3, 3)),
    lambda a, b: np.pad(a, 1, mode="wrap"),
    lambda a, b: np.triu(a),
    lambda a, b: np.diag(a[0]),
    lambda a, b: np.choose(np.eye(*a.shape, dtype=int), [a, b]),
    lambda a, b: np.array(a.T.tolist()),
    lambda a, b: np.array(list(zip(a, b, strict=True))),
    lambda a, b: np.meshgrid(a[0], b[0])[1],
    lambda a, b: pd.DataFrame(a).sort_index(ascending=False).to_numpy(),
    lambda a, b: pd.DataFrame(a).unstack().to_numpy(),
]


@pytest.mark.parametrize("shape", slow_except(list(product((2, 3), repeat=2)), (2, 3)), ids=str)
def test_reshaping_never_moves_the_blame(shape):
    tracer, rng = Tracer(UserCode(Small()), 1e19), np.random.default_rng(shape)
    with tracer.instrumenter.listening():
        table(np.ones(1))
    with tracer.instrumenter.swapped():
        for choices, reshape in product(([1.0, 2, 3], [2.0, 3]), FOLLOWED + OTHERS):
            cells = rng.choice(choices, (2, *shape))
            with tracer.tracing(0), np.errstate(invalid="ignore"):
                result = reshape(table(cells[0]), table(cells[1]))
            truth, sources = reshape(*cells), tracer.labels.of(result).every_source()
            for cell, source in zip(truth[truth > 1], sources[truth > 1], strict=True):
                line = f"line {reshape.__code__.co_firstlineno}"
                if source is None or source.kind == "unknown":
                    assert reshape in OTHERS, line
                else:
                    assert source.made.site.text == MAKERS[cell], line
