"""Scores that hold cut episodes, and evaluation envs that are not guarded."""

import pytest
from ray import tune

import nanguard_env as ng
from nanguard_env.integrations.rllib import guard_config

from ...helpers import Scripted
from .envs import CutAtTimes
from .runs import assert_cut_episodes_are_called_out, on_old_stack, ppo, scored

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("form", ["overrides", "a whole config", "old stack"])
def test_the_evaluation_env_is_guarded_and_its_cut_episodes_are_called_out(build, form):
    tune.register_env("healthy", lambda _: Scripted())
    own = scored(ppo(CutAtTimes), None) if form == "a whole config" else {"env": CutAtTimes}
    config = scored(ppo("healthy"), own)
    algorithm = build(guard_config(on_old_stack(config) if form == "old stack" else config))
    assert_cut_episodes_are_called_out(algorithm)


def test_an_evaluation_env_that_was_set_later_is_called_out(build):
    tune.register_env("healthy", lambda _: Scripted())
    config = scored(guard_config(ppo("healthy")), {"env": "healthy"})
    with pytest.warns(ng.NanGuardWarning, match="evaluation env is not guarded"):
        build(config.evaluation(evaluation_duration=1)).evaluate()
