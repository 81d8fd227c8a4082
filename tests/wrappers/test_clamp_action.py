import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple

import nanguard_env as ng

from ..helpers import INF, NAN, Scripted

MAX = float(np.finfo(np.float32).max)


@pytest.mark.parametrize(
    ("box", "bounds"),
    [
        (Box(-INF, INF, (1,)), (-1, 1)),
        (Box(-MAX, MAX, (1,)), (-1, 1)),
        (Box(-MAX, MAX, (1,), np.float64), (-1, 1)),
        (Box(3, INF, (1,)), (3, 5)),
        (Box(-INF, -3, (1,)), (-5, -3)),
        (Box(-INF, INF, (1,), np.int16), (-1, 1)),
    ],
)
def test_automatic_bounds_are_named_in_one_warning(box, bounds):
    with pytest.warns(
        ng.NanGuardWarning, match=rf"action to \[{bounds[0]}, {bounds[1]}\]"
    ) as caught:
        space = ng.ClampAction(Scripted(action_space=box)).action_space
    assert (space.low[0], space.high[0], space.dtype, len(caught)) == (*bounds, box.dtype, 1)


def test_bounds_by_field_fill_only_what_is_missing_and_keep_the_order_of_keys():
    half = Box(np.float32([0, -INF]), np.float32([INF, 7]))
    declared = Dict([("z", Tuple([half, Discrete(2)])), ("a", Box(0, 255, (1,), np.uint8))])
    env = ng.ClampAction(Scripted(action_space=declared), action_bounds={"action.z": (-9, [4, 5])})
    box = env.action_space["z"][0]
    assert (list(env.action_space), box.low.tolist(), box.high.tolist()) == (
        ["z", "a"],
        [0, -9],
        [4, 7],
    )
    action = env.action({"z": ([INF, -20], 1), "a": [300.0]})
    assert (action["z"][0].tolist(), action["z"][1], action["a"].tolist()) == ([4, -9], 1, [255])


def test_it_looks_through_clip_action():
    clipped = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.ClipAction(gym.make("Pendulum-v1")))
    assert ng.ClampAction(clipped).action_space == Box(-2, 2, (1,))


def test_alone_it_still_keeps_nan_from_the_env():
    with pytest.raises(ng.NanGuardError, match="NaN"):
        ng.ClampAction(Scripted()).action([NAN, 0])
