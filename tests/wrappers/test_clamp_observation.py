import numpy as np
import pytest
from gymnasium.spaces import Box

import nanguard_env as ng

from ..helpers import FREE, INF, ZERO, Scripted


@pytest.mark.parametrize(
    ("dtype", "options", "high"),
    [
        (np.float32, {}, 1e10),
        (np.float16, {}, 65504),
        (np.float64, {"max_magnitude": {"observation": 50}}, 50),
        (np.float32, {"observation_bounds": (-3, 4)}, 4),
        (np.float32, {"observation_bounds": "keep"}, INF),
    ],
)
def test_bounds(dtype, options, high):
    env = ng.ClampObservation(Scripted({}, Box(-INF, INF, (3,), dtype)), **options)
    assert (env.observation_space.high.tolist(), env.observation_space.dtype) == ([high] * 3, dtype)


def test_it_clips_to_its_own_bounds_and_not_to_the_declared_ones():
    space = Box(np.float32([0, 0, -INF]), np.float32([1, INF, INF]))
    env = ng.ClampObservation(
        Scripted({}, space, good=np.float32([7, -7, -7])), observation_bounds=(-5, 5)
    )
    assert env.reset()[0].tolist() == env.step(ZERO)[0].tolist() == [7, -7, -5]


def test_alone_it_clips_to_the_automatic_bounds():
    env = ng.ClampObservation(Scripted({}, FREE, good=np.float32([INF, 0, 0])))
    env.reset()
    assert env.step(ZERO)[0].tolist() == [1e10, 0, 0]
