"""Runs in which RLlib diverges on a healthy env."""

import re

import pytest
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig

import nanguard_env as ng
from examples.runaway_point import RunawayPoint
from nanguard_env.integrations.rllib import guard_config
from nanguard_env.libraries.ray import keep_sampler_out_of_loss

from ...learner.learners import is_finite
from .runs import diverging, on_old_stack, ppo, train_until, weights

pytestmark = pytest.mark.slow
DEAD_BY = 8000  # steps, for a bare run on the old stack


def test_unbounded_actions_end_in_nan_bare_and_not_guarded(build):
    def config(seed):  # a high learning rate brings the crash forward from 70k steps
        config = on_old_stack(ppo(RunawayPoint)).debugging(seed=seed)
        model = {"fcnet_hiddens": [32, 32], "fcnet_activation": "relu"}
        config.training(lr=0.01, entropy_coeff=0.01, model=model, minibatch_size=128, num_epochs=8)
        config.training(train_batch_size=128, train_batch_size_per_learner=128)
        return config.env_runners(num_envs_per_env_runner=4)

    runs = ((seed, train_until(build(config(seed)), 6000)) for seed in range(2, 10))
    seed, (died_at, error, _) = next(run for run in runs if run[1][1])
    assert "Expected parameter loc" in str(error)
    algorithm = build(guard_config(config(seed), action_bounds=(-1, 1)))
    assert train_until(algorithm, died_at + 4000)[1] is None
    assert is_finite(weights(algorithm))


@pytest.mark.parametrize("config_class", [IMPALAConfig, APPOConfig])
def test_a_diverging_learner_dies_bare_and_is_named_guarded(build, config_class):
    bare = build(diverging(config_class))
    keep_sampler_out_of_loss(bare.get_policy())  # or a race may kill it first
    died_at, error, _ = train_until(bare, DEAD_BY)
    assert re.match("The learner thread died|Expected parameter", str(error))

    algorithm = build(guard_config(diverging(config_class), max_skips=3))
    _, error, (warned_at, warning) = train_until(algorithm, died_at + 20_000)
    assert warned_at <= died_at - 2000
    assert re.search(r"env's output was finite for all [\d,]+ steps; log_std rose from", warning)
    assert "entropy_coeff (now 0.1) or lr (now 0.1)" in warning
    assert error is None or isinstance(error, ng.NanGuardError)
    assert is_finite(weights(algorithm))


@pytest.mark.parametrize("config_class", [IMPALAConfig, APPOConfig])
def test_with_a_cap_it_outlives_the_bare_run(build, config_class):
    algorithm = build(guard_config(diverging(config_class), max_log_std=2))
    assert train_until(algorithm, DEAD_BY)[1] is None
    assert is_finite(weights(algorithm))
    counts = algorithm.train()["nanguard"]
    assert counts["log_std"] <= 2 and counts["actions_at_bound"] > 0


@pytest.mark.parametrize("cap", [None, 2])
@pytest.mark.parametrize("config_class", [IMPALAConfig, APPOConfig])
def test_on_the_new_stack_a_log_std_on_its_way_to_the_cap_is_reported(build, config_class, cap):
    algorithm = build(guard_config(diverging(config_class, old_stack=False), max_log_std=cap))
    _, error, (_, warning) = train_until(algorithm, 3000)
    counts = algorithm.train()["nanguard"]
    assert (error, "log_std has reached" in warning) == (None, True)
    assert counts["log_std"] <= (cap or 20)
    assert counts["actions_at_bound"] > 0.6
    assert any("log_std has reached" in cause for cause in counts["causes"])
