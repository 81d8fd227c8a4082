import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import ClipAction

import nanguard_env as ng

from ..helpers import INF, Scripted


def test_a_constant_element_gets_its_constant():
    env = ng.NormalizeAction(Scripted(action_space=Box(np.float32([3, 0]), np.float32([3, 4]))))
    assert env.action([0.3, 0.5]).tolist() == [3, 3]


def test_integers_are_rounded_to_the_nearest():
    env = ng.NormalizeAction(Scripted(action_space=Box(0, 10, (3,), np.int32)))
    assert env.action_space == Box(-1, 1, (3,), np.float32)
    assert env.action([-0.95, 0.0, 0.95]).tolist() == [0, 5, 10]


def test_it_looks_through_clip_action():
    env = ng.NormalizeAction(ClipAction(Scripted(action_space=Box(2, 6, (1,)))))
    assert env.action([1]).tolist() == [6]


def test_an_unbounded_space_is_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"NormalizeAction\(ClampAction"):
        ng.NormalizeAction(Scripted(action_space=Box(0, INF, (1,))))
