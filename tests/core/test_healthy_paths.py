"""Each quick way of a step must give what the careful look gives, and take all ordinary values."""

import contextlib
import copy
import pickle
import warnings
from collections import OrderedDict
from unittest import mock

import gymnasium as gym
import mujoco
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard_env as ng
from nanguard_env.core.guard import Guard, guard_of
from nanguard_env.faults.masks import _MaskRule
from nanguard_env.faults.numbers import NumbersCheck
from nanguard_env.faults.step import StepCheck
from nanguard_env.spaces import Rescale

from ..contract import BALL
from ..helpers import FREE, INF, NAN, UNIT, ZERO, Scripted, bad, files, incidents
from ..multi_agent_envs import Pair

PAST_WARM_UP = 230
VALUES = [NAN, INF, -INF, 1e20, -1e10, 1.0001e10, 3e4, 1e6, 50.0, -0.0, 1e-40]
REWARDS = [*VALUES, *map(np.float64, VALUES), np.float32(NAN), None, "1", 10**400, -7, True]
REWARDS += [np.float32([-2]), np.array(NAN), np.zeros(2), np.ma.masked]
VIEWS = [bad(value)["observation"] for value in VALUES]
VIEWS += [np.ones(3), np.ones((1, 3), np.float32), np.ones(6, np.float32)[::2], np.ones(4), None]
VIEWS += [[1, 2.0, NAN], [1, 2, 3], np.int64([1, -2, 2**40]), np.float32([0, NAN, 0]).astype(">f4")]
MASKS = [np.int8([0, 0]), [1, 0], np.float32([NAN, 1]), (False, False), None]
LINES = st.one_of(
    st.builds(dict, reward=st.sampled_from(REWARDS)),
    st.builds(dict, observation=st.sampled_from(VIEWS)),
    st.builds(dict, terminated=st.sampled_from([True, NAN, np.False_, 0])),
    st.builds(dict, info=st.builds(dict, action_mask=st.sampled_from(MASKS))),
    st.just({"raises": KeyError("solver")}),
)
ACTIONS = {
    "box": (Box(0, 4, (2,)), [ZERO, np.float32([1, -1]), np.float32([1.0000001, 0]), np.ones(2)]),
    "unit": (UNIT, [ZERO, np.float32([0, NAN]), np.ones(4, np.float32)[::2], [0, 1], ZERO[:1]]),
    "discrete": (Discrete(2), [0, 1, np.int64(1), -1, 2**70, True, np.array(1)]),
}


def story(env, actions, of_agents=False):
    """All that a trainer gets, and then the counts. An error is told by its first line."""
    told, has_ended = [], True
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for action in actions:
            try:
                if has_ended:
                    told.append(env.reset(seed=0))
                step = env.step({"a": 0, "b": action} if of_agents else action)
                has_ended = not env.agents if of_agents else step[2] or step[3]
                told.append(step)
            except (ng.NanGuardError, KeyError) as error:
                told.append(str(error).splitlines()[0])
                has_ended = True
    return [*map(repr, told), ng.stats(env)]


@contextlib.contextmanager
def no_screens():
    with (
        mock.patch.object(NumbersCheck, "screen", lambda *_: None),
        mock.patch.object(Rescale, "screen", lambda *_: None),
        mock.patch.object(StepCheck, "screen_reward", lambda *_: None),
        mock.patch.object(_MaskRule, "screen", lambda *_: False),
    ):
        yield


@st.composite
def plays(draw, start=0):
    space, choices = ACTIONS[draw(st.sampled_from(sorted(ACTIONS)))]
    script = draw(st.dictionaries(st.integers(start + 1, start + 12), LINES, max_size=4))
    odd = draw(
        st.dictionaries(st.integers(start, start + 12), st.sampled_from(choices), max_size=2)
    )
    return script, space, [odd.get(at, choices[0]) for at in range(start + 15)]


@settings(max_examples=200)
@given(plays(), st.sampled_from([Scripted, Pair]), st.booleans())
def test_the_screens_give_what_the_careful_look_gives(play, kind, fills):
    script, space, actions = play
    options = {"on_outlier": "ignore", "record_dir": None, "trace": False, "recover_from": KeyError}
    options |= {"fill": {"observation": {"posinf": 9}, "reward": {"nan": -1}}} if fills else {}

    def told():
        bare = kind(script, action_space=space, length=14)
        all_told = story(ng.guard(bare, **options), actions, kind is Pair)
        return all_told, repr((bare.members["b"] if kind is Pair else bare).received)

    quick = told()
    with no_screens():
        assert told() == quick


def nested(first, second):
    return {"a": first, "b": (second, 1)}


NESTED_LINES = st.fixed_dictionaries(
    {},
    optional={
        "observation": st.builds(nested, *[st.sampled_from(VIEWS)] * 2),
        "reward": st.sampled_from([*(np.array([-1, value]) for value in VALUES), [1, 2], 1.0]),
    },
)


@given(st.dictionaries(st.integers(1, 12), NESTED_LINES, max_size=4))
def test_so_they_do_for_nested_views_and_vectors_of_rewards(lines):
    script = {t: {"reward": np.float32([-1, 2])} | lines.get(t, {}) for t in range(15)}
    space = Dict(a=FREE, b=Tuple([FREE, Discrete(2)]))

    def told():
        bare = Scripted(script, space, length=14, good=nested(ONES, ONES))
        bare.reward_space = free(2)
        return story(ng.guard(bare, record_dir=None, trace=False), [ZERO] * 15)

    quick = told()
    with no_screens():
        assert told() == quick


@settings(max_examples=40)
@given(plays(PAST_WARM_UP))
def test_the_express_leaves_the_record_that_the_usual_step_leaves(tmp_path_factory, play):
    script, space, actions = play
    records = []
    for has_express in (True, False):
        folder = tmp_path_factory.mktemp("incidents")
        bare = Scripted(script, action_space=space, length=300)
        env = ng.guard(bare, record_dir=folder, trace=False, on_outlier="repair")
        guard = guard_of(env)
        guard._until_express = 0 if has_express else INF
        told = story(env, actions[:PAST_WARM_UP])
        assert bool(guard.express.rows) == has_express
        env.reset = lambda seed: None  # so that the story goes on in this episode
        told += story(env, actions[PAST_WARM_UP:])
        guard._catch_up()
        recording = guard._journal.recording({}, None)
        kept = [*recording.actions, recording.digests.tobytes(), vars(guard._state)]
        records.append((told, kept, [repr(one.recent) for one in incidents(folder)]))
    assert records[0] == records[1]


def warmed_up(bare, action=ZERO, **options):
    env = ng.guard(bare, **options)
    env.reset(seed=0)
    for _ in range(PAST_WARM_UP):
        env.step(action)
    assert guard_of(env).express.rows
    return env


def test_an_incident_after_express_steps_replays():
    script = {PAST_WARM_UP + 5: bad()}
    env = warmed_up(Scripted(script, length=300))
    for _ in range(5):
        env.step(ZERO)
    assert ng.replay(files()[0], lambda: Scripted(script, length=300)).reproduced


def test_the_express_hears_mujocos_alarm():
    model, bare = mujoco.MjModel.from_xml_string(BALL), Scripted(length=300)
    bare.data = mujoco.MjData(model)
    env = warmed_up(bare)
    bare.data.qvel[:] = 1e30
    mujoco.mj_step(model, bare.data)
    assert env.step(ZERO)[3]
    assert ng.stats(env)["by_kind"] == {"simulator": 1}


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_has_the_steps_that_the_express_holds(clone):
    env = warmed_up(Scripted({PAST_WARM_UP + 1: bad()}, length=300))
    twin = clone(env)
    assert data_equivalence(twin.step(ZERO)[:4], env.step(ZERO)[:4])
    assert ng.stats(twin) == ng.stats(env)
    assert (twin.unwrapped.t, env.unwrapped.t) == (PAST_WARM_UP + 1,) * 2


@pytest.mark.parametrize("kind", [Scripted, Pair])
def test_a_copy_hears_the_alarm_of_its_own_simulator(kind):
    model, bare = mujoco.MjModel.from_xml_string(BALL), kind(length=300)
    bare.data, action = mujoco.MjData(model), ZERO if kind is Scripted else {"a": 0, "b": ZERO}
    env = ng.guard(bare)
    env.reset()
    for _ in range(PAST_WARM_UP):
        env.step(action)
    twin = copy.deepcopy(env)
    twin.data.qvel[:] = 1e30
    mujoco.mj_step(model, twin.data)
    twin.step(action), env.step(action)
    assert (ng.stats(twin)["cut"], ng.stats(env)["cut"]) == (1, 0)


@pytest.mark.parametrize("acted", [Discrete(2**62), MultiDiscrete([2**32, 3])], ids=str)
def test_a_vast_choice_of_actions_needs_no_room_for_a_mask(acted):
    assert len(pickle.dumps(ng.guard(Scripted(action_space=acted)))) < 1e5


def test_the_express_yields_to_a_trace_that_another_env_has_started():
    class Tank(Scripted):
        def _result(self):
            observation, _, *rest = super()._result()
            return observation, np.sqrt(np.float64(self.level)), *rest

    first, second = Tank(length=300), Tank(length=300)
    first.level = second.level = 1.0
    envs = [warmed_up(bare, record_dir=None) for bare in (first, second)]
    first.level = second.level = -1.0
    with pytest.warns(ng.NanGuardWarning, match="Origin: `np.sqrt"):
        for env in envs:
            env.step(ZERO)


def test_it_also_yields_if_that_starts_in_the_middle_of_its_step():
    class Nesting(Scripted):
        def step(self, action):
            if self.t == PAST_WARM_UP:
                guard_of(env).express.stop()
            return super().step(action)

    env = warmed_up(Nesting(length=300))
    for _ in range(2):
        env.step(ZERO)
    assert (guard_of(env).express.rows, ng.stats(env)["steps"]) == ([], PAST_WARM_UP + 2)


def free(*shape, dtype=np.float32):
    return Box(-INF, INF, shape, dtype)


ONES = np.ones(3, np.float32)
STAMPED = Box(np.array([0, -1.0]), np.array([2e12, 1.0]), dtype=np.float64)
ORDINARY = {
    "a mixed list": {"good": [1, 2.0, np.uint8(3)]},
    "a tuple": {"good": (1.0, 2.0, 3.0)},
    "another shape": {"good": ONES[None]},
    "negative integers": {"good": np.int64([-1, 2, 3])},
    "half floats": {"good": np.full(300, 90, np.float16), "observation_space": free(300)},
    "a declared timestamp": {"good": np.array([1.7e12, 0.5]), "observation_space": STAMPED},
    "a NumPy integer": {"good": np.int32(1), "observation_space": Discrete(2)},
    "an OrderedDict": {"good": OrderedDict(a=ONES), "observation_space": Dict(a=FREE)},
    "text": {"good": ("ab", ONES), "observation_space": Tuple([Text(2), FREE])},
    "an infinity to fill": {"good": np.float32([1, INF, 1])},
    **{
        f"a reward of {reward!r}": {"line": {"reward": reward}}
        for reward in (
            np.float32([1]),
            np.array(1),
            np.True_,
            np.float16(1),
            np.uint8(1),
            [1.0],
            NAN,
        )
    },
    **{
        f"a mask of {mask!r}": {"line": {"info": {"action_mask": mask}}, "action_space": space}
        for space, mask in (
            (Discrete(2), np.float32([0, 1])),
            (Discrete(2), [False, True]),
            (Discrete(2), [np.False_, np.True_]),
            (MultiDiscrete([2, 2]), np.int64([0, 1, 1, 0])),
            (MultiDiscrete([2, 2]), (np.int8([0, 1]), np.int8([1, 0]))),
            (MultiBinary(2), np.int8([0, 0])),
        )
    },
}


@pytest.mark.parametrize("kind", ORDINARY)
@pytest.mark.parametrize("shape", ["one env", "agents"])
def test_no_ordinary_step_keeps_taking_the_way_of_a_fault(kind, shape):
    own = dict(ORDINARY[kind])
    script = dict.fromkeys(range(300), own.pop("line", {}))
    bare = (Pair if shape == "agents" else Scripted)(script, length=300, **own)
    env = ng.guard(bare, fill={"observation": {"posinf": 5}, "reward": {"nan": 0}})
    action = np.zeros_like(own.get("action_space", UNIT).sample())[()]
    action = {"a": 0, "b": action} if shape == "agents" else action
    env.reset()
    for _ in range(PAST_WARM_UP):
        env.step(action)
    with (
        mock.patch.object(Guard, "_conclude", side_effect=AssertionError),
        mock.patch.object(_MaskRule, "look_carefully", side_effect=AssertionError),
    ):
        for _ in range(5):
            env.step(action)
    assert ng.stats(env)["faults"] == 0


class Paying(SyncVectorEnv):
    reward_space = free(2)

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, np.stack([rewards, rewards], axis=1), *rest


def test_nor_does_a_vector_reward_or_a_batch_with_a_fill():
    paying = Scripted({t: {"reward": np.float32([-1, 2])} for t in range(300)}, length=300)
    paying.reward_space = free(2)
    far = SyncVectorEnv([lambda: Scripted(good=np.float32([1, INF, 1]), length=300)] * 2)
    both, two = Paying([lambda: Scripted(length=300)] * 2), np.stack([ZERO] * 2)
    for bare, action in ((paying, ZERO), (far, two), (both, two)):
        env = ng.guard(bare, fill={"observation": {"posinf": 5}})
        env.reset()
        for _ in range(PAST_WARM_UP):
            env.step(action)
        with (
            mock.patch.object(StepCheck, "inspect", side_effect=AssertionError),
            mock.patch.object(NumbersCheck, "bad_rows", side_effect=AssertionError),
        ):
            observation = env.step(action)[0]
        assert np.isfinite(observation).all()


@pytest.mark.parametrize("by_channel", [False, True])
def test_like_bounds_are_kept_once(by_channel):
    high = np.broadcast_to(np.float32([1, 1, 1e11 if by_channel else 1]), (90, 120, 3))
    bare = Scripted(observation_space=Box(0 * high, high))
    check = guard_of(ng.guard(gym.Wrapper(bare)))._check.observation
    assert (check._high.size, check._declared.size) == ((3, 6) if by_channel else (1, 2))
    frame = np.zeros_like(high)
    frame[7, 9] = 5e10
    assert [fault.index for fault in check.faults(frame)] == [(7, 9, 0)]
