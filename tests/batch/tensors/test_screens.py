"""A batch's screen must give what the careful look gives, in NumPy and on tensors."""

import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

import nanguard_env as ng
from nanguard_env.batch.tensors.screen import TensorScreen

from ...core.test_healthy_paths import VALUES, no_screens
from ...helpers import INF, NAN, Scripted, bad
from .test_contract import AsSimulator, InTorch

BATCHES = {
    "next step": SyncVectorEnv,
    "same step": lambda makers: SyncVectorEnv(makers, autoreset_mode="SameStep"),
    "SB3": DummyVecEnv,
    "tensors": InTorch,
    "a simulator": lambda makers: AsSimulator(InTorch(makers)),
}
STEPS = 14
LINES = st.fixed_dictionaries(
    {},
    optional={
        "observation": st.sampled_from([bad(value)["observation"] for value in VALUES]),
        "reward": st.sampled_from(VALUES),
        "terminated": st.just(True),
        "info": st.sampled_from([{"action_mask": np.int8([0, legal])} for legal in (0, 1)]),
    },
)
SCRIPTS = st.dictionaries(st.integers(1, 6), LINES, max_size=3)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "fill": st.just({"observation": {"posinf": 9}, "reward": {"nan": -1}}),
        "observation_bounds": st.just((-4, 4)),
    },
)


def without_padding(step):
    """Stacked final observations also have rows that go on. Those need only be finite."""
    *values, infos = step
    if isinstance(infos, dict) and torch.is_tensor(finals := infos.get("final_obs")):
        assert finals.isfinite().all()
        infos = infos | {"final_obs": finals[values[2] | values[3]]}
    return *values, infos


def batch_story(env, actions):
    """All that a trainer gets until the run stops, and then the counts."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        told = [repr(env.reset())]
        try:
            for action in actions:
                told.append(repr(without_padding(env.step(action))))
        except ng.NanGuardError as error:
            told.append(str(error).splitlines()[0])
    return told, ng.stats(env)


@pytest.mark.parametrize("kind", BATCHES)
@settings(max_examples=50)
@given(
    scripts=st.tuples(SCRIPTS, SCRIPTS),
    options=OPTIONS,
    acted=st.sampled_from([Box(0, 4, (2,)), Discrete(2)]),
    last_action=st.sampled_from([0, 1, 3, NAN, -INF, 1e20]),
)
def test_the_screen_gives_what_the_careful_look_gives(kind, scripts, options, acted, last_action):
    actions = np.ones((STEPS, 2, *acted.shape), acted.dtype)
    if isinstance(acted, Box):
        actions[-1, 1, 0] = last_action
    if kind in ("tensors", "a simulator"):
        actions = torch.tensor(actions)

    def told():
        members = [Scripted(script, action_space=acted, length=6) for script in scripts]
        bare = BATCHES[kind]([lambda one=one: one for one in members])
        restart = bare.restart if kind == "tensors" else None
        env = ng.guard(bare, restart=restart, trace=False, record_dir=None, **options)
        return batch_story(env, actions), repr([one.received for one in members])

    quick = told()
    with no_screens(), mock.patch.object(TensorScreen, "_passed", lambda *_: None):
        assert told() == quick
