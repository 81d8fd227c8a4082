"""Healthy envs over many spaces and wrappers, to be played bare and guarded."""

import copy
import dataclasses
import enum
import warnings

import gymnasium as gym
import numpy as np
from gymnasium import spaces, wrappers
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import strategies as st

import nanguard_env as ng

from .helpers import INF, files

STEPS = 12


class Side(enum.Enum):
    LEFT = 1


def boxes(bounds, dtypes):
    shapes = st.sampled_from([(), (1,), (3,), (2, 2), (150,)])
    return st.builds(lambda b, s, d: spaces.Box(*b, s, d), bounds, shapes, st.sampled_from(dtypes))


def nested(leaves):
    def containers(children):
        keys = st.sampled_from(["a", "b.c", 0, (0, 1), Side.LEFT])
        dicts = st.dictionaries(keys, children, min_size=1, max_size=3)
        tuples = st.lists(children, min_size=1, max_size=3).map(spaces.Tuple)
        return dicts.map(lambda parts: spaces.Dict(list(parts.items()))) | tuples

    return st.recursive(leaves, containers, max_leaves=3)


FLOATS = [np.float16, np.float32, np.float64]
COUNTED = st.sampled_from(
    [spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(3)]
)
FINITE = st.sampled_from([(-1, 1), (0, 10), (-0.5, 0.25), (2, 2), (-(2**-12), 2**-12)])
FREE = st.sampled_from([(-INF, INF), (0, INF)])
INTEGERS = boxes(st.just((0, 100)), [np.uint8, np.int64])
FREE_FORM = st.sampled_from([spaces.Text(4), spaces.Sequence(spaces.Box(0, 1, (2,)))])
OBSERVED = nested(boxes(FINITE | FREE, FLOATS) | INTEGERS | COUNTED | FREE_FORM)
ACTED = nested(boxes(FINITE, FLOATS) | INTEGERS | COUNTED)
UNIT_ACTED = nested(boxes(st.just((-1, 1)), [np.float32]) | COUNTED)  # rescaling changes nothing
WRAPPERS = {
    "time limit": lambda env: wrappers.TimeLimit(env, 3),
    "order": wrappers.OrderEnforcing,
    "frame stack": lambda env: wrappers.FrameStackObservation(env, 3),
    "flatten": wrappers.FlattenObservation,
    "clip reward": lambda env: wrappers.ClipReward(env, -0.5, 0.5),
    "delay": lambda env: wrappers.DelayObservation(env, 0),
}
REWARDS = {"float": float, "float32": np.float32, "int": int, "bool": bool, "array": np.array}


class Sampler(gym.Env):
    """Returns seeded samples of its space, and keeps what it was sent."""

    def __init__(self, observed, acted, reward):
        self.observation_space, self.action_space = copy.deepcopy((observed, acted))
        self.reward, self.level, self.received = REWARDS[reward], 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(1000)))
        return self.observe(), {"level": self.level}

    def step(self, action):
        self.received.append(action)
        draw = self.np_random.normal()
        return self.observe(), self.reward(draw), draw > 1, False, {"level": self.level}

    def observe(self):
        with np.errstate(all="ignore"):
            return self.observation_space.sample()


@dataclasses.dataclass
class Setup:
    observed: gym.Space
    acted: gym.Space
    rescales: bool
    reward: str
    beneath: list

    def make(self):
        env = Sampler(self.observed, self.acted, self.reward)
        for name in self.beneath:
            env = WRAPPERS[name](env)
        return env

    def guard(self, env):
        return ng.guard(env, normalize_actions=self.rescales)

    def actions(self, space):
        space = copy.deepcopy(space)
        space.seed(0)
        with np.errstate(all="ignore"):
            return [space.sample() for _ in range(STEPS)]


@st.composite
def setups(draw):
    rescales = draw(st.booleans())
    beneath = draw(st.lists(st.sampled_from(list(WRAPPERS)), max_size=2, unique=True))
    acted, reward = draw(UNIT_ACTED if rescales else ACTED), draw(st.sampled_from(list(REWARDS)))
    return Setup(draw(OBSERVED), acted, rescales, reward, beneath)


def outcome(play, guard):
    """All that `play(guard)` yields, then the type of its error; and the warnings on the way."""
    seen = []
    with warnings.catch_warnings(record=True) as caught, np.errstate(all="warn"):
        warnings.simplefilter("always")
        np.random.seed(0)
        try:
            seen += map(copy.deepcopy, play(guard))
        except Exception as error:
            seen.append(type(error).__name__)
    return [*seen, np.random.random()], {str(one.message) for one in caught}


def assert_no_difference(play, guard):
    (bare, bare_warnings), (guarded, warned) = outcome(play, lambda e: e), outcome(play, guard)
    assert len(guarded) == len(bare), (bare[-2:], guarded[-2:])
    for ours, theirs in zip(guarded, bare, strict=True):
        assert data_equivalence(ours, theirs, exact=True), (ours, theirs)
    assert (warned - bare_warnings, files()) == (set(), [])


def as_arrays(value):
    """The guard hands on a Box's action as an array, where it may have been a scalar."""
    if isinstance(value, dict):
        return {key: as_arrays(part) for key, part in value.items()}
    return [*map(as_arrays, value)] if isinstance(value, list | tuple) else np.asarray(value)
