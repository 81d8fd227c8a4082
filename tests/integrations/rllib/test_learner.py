"""The learner's guard, on both API stacks."""

import functools
import warnings

import pytest
import torch
from ray.rllib.algorithms.sac import SACConfig

import nanguard_env as ng
from nanguard_env.integrations.rllib import guard_config

from ...helpers import INF, files, incidents
from ...learner.learners import is_finite, spoil_gradient
from .runs import (
    SMALL,
    add_bug,
    first_parameter,
    on_old_stack,
    ppo,
    saved,
    weights,
)


def test_one_nan_gradient_is_zeroed_in_silence_bare_and_reported_guarded(build):
    algorithm = build(ppo("Pendulum-v1"))
    spoil_gradient(first_parameter(algorithm), [1])
    algorithm.train()

    algorithm = build(guard_config(ppo("Pendulum-v1")))
    spoil_gradient(first_parameter(algorithm), [1])
    with pytest.warns(ng.NanGuardWarning, match=r"gradient of default_policy\..* is NaN"):
        assert algorithm.train()["nanguard"]["skipped"] == 1
    state = algorithm.learner_group._learner.get_state()
    assert is_finite([state["rl_module"], state["optimizer"]])
    restored = type(algorithm).from_checkpoint(saved(algorithm))
    assert is_finite(weights(restored))
    assert restored.train()["nanguard"]["skipped"] == 0
    restored.stop()


@pytest.mark.parametrize("old_stack", [False, True], ids=["new stack", "old stack"])
def test_a_bug_in_a_model_is_traced_to_its_line(build, old_stack):
    config = ppo("Pendulum-v1").training(num_epochs=2)
    algorithm = build(guard_config(on_old_stack(config) if old_stack else config))
    if old_stack:
        add_bug(algorithm.get_policy().model)
    else:
        algorithm.learner_group.foreach_learner(lambda one: add_bug(one.module["default_policy"]))
    with pytest.warns(ng.NanGuardWarning, match=r"`SqrtBackward0`.*\n.*runs.py:"):
        algorithm.train()
    assert [incident.origin.operation for incident in incidents()] == ["SqrtBackward0"]


def sac(env):
    config = SACConfig().environment(env).rl_module(model_config=SMALL)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=25)
    return config.training(
        num_steps_sampled_before_learning_starts=40, train_batch_size_per_learner=16
    )


@pytest.mark.parametrize("make", [ppo, sac])
@pytest.mark.slow
def test_a_healthy_run_is_quiet(build, make):
    algorithm = build(guard_config(make("Pendulum-v1")))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ng.NanGuardWarning)
        counts = [algorithm.train()["nanguard"] for _ in range(2)][-1]
    assert (counts["faults"], counts["skipped"], files()) == (0, 0, [])
    assert counts["updates"] > 0
    assert -3 < counts["log_std"] < 3


def test_a_healthy_run_is_bit_identical(build):
    def trained(guard):
        algorithm = build(guard(ppo("MountainCarContinuous-v0")))
        algorithm.train()
        return weights(algorithm)

    torch.testing.assert_close(trained(guard_config), trained(lambda c: c), rtol=0, atol=0)


@pytest.mark.slow
def test_endless_overflows_under_rllibs_gradient_scaler_stop_the_run(build):
    scaler = functools.partial(torch.amp.GradScaler, "cpu")
    config = ppo("Pendulum-v1").experimental(_torch_grad_scaler_class=scaler)
    algorithm = build(guard_config(config.training(minibatch_size=4)))
    spoil_gradient(first_parameter(algorithm), [1, 2, *range(17, 999)], INF)
    assert algorithm.train()["nanguard"]["skipped"] == 0
    with pytest.raises(ng.NanGuardError, match="scaler's scale down to"):
        for _ in range(3):
            algorithm.train()


def test_a_policy_keeps_its_one_guard_when_another_is_added(build):
    algorithm = build(guard_config(on_old_stack(ppo("Pendulum-v1"))))
    policy = algorithm.get_policy()
    hooks = policy._optimizers[0]._optimizer_step_pre_hooks
    before = len(hooks)
    added = algorithm.add_policy("added", type(policy))
    assert len(hooks) == len(added._optimizers[0]._optimizer_step_pre_hooks) == before > 0
