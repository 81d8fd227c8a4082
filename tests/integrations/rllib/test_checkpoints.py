"""What a guarded algorithm saves."""

import gymnasium as gym
import numpy as np
import pytest
from ray.rllib.policy.policy import Policy

from nanguard_env.integrations.rllib import guard_config

from ...helpers import Scripted, bad, python
from ...learner.learners import WITHOUT_THE_PACKAGE
from .envs import Glitchy
from .runs import on_old_stack, ppo, saved

pytestmark = pytest.mark.slow


def test_a_checkpoint_of_either_stack_loads_without_the_package(build, cluster):
    script = (
        f"import ray; from ray.rllib.algorithms import Algorithm; ray.init({cluster.address!r})"
    )
    for name, config in ("new", ppo("Pendulum-v1")), ("old", on_old_stack(ppo("Pendulum-v1"))):
        algorithm = build(guard_config(config, max_log_std=2))
        algorithm.train()
        script += f"; Algorithm.from_checkpoint({saved(algorithm, name)!r}).train()"
    result = python("-c", WITHOUT_THE_PACKAGE + script)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "nothing is guarded" in result.stderr


def test_a_policy_of_the_old_stack_is_saved_and_loaded(build):
    algorithm = build(guard_config(on_old_stack(ppo(Glitchy)), max_log_std=2))
    algorithm.train()
    policy = Policy.from_checkpoint(saved(algorithm))["default_policy"]
    np.testing.assert_equal(policy.get_weights(), algorithm.get_policy().get_weights())


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_an_algorithm_from_a_checkpoint_has_counts_of_its_own(build, runners, capsys):
    gym.register("DriverOnly-v0", Scripted, kwargs={"script": {3: bad()}})
    algorithm = build(guard_config(ppo("DriverOnly-v0", runners)))
    algorithm.train()
    restored = type(algorithm).from_checkpoint(saved(algorithm))
    assert [one.train()["nanguard"]["faults"] for one in (restored, algorithm)] == [7, 13]
    algorithm.stop()
    capsys.readouterr()
    restored.train()
    restored.stop()
    assert capsys.readouterr().err.count("env faults: 13 (nan)") == 1
