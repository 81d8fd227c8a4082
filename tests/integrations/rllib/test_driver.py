"""What reaches the driver. Each remote runner or learner takes seconds to start."""

import contextlib

import numpy as np
import pytest
import ray
import torch
from ray import tune
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import nanguard_env as ng
from nanguard_env.integrations.rllib import guard_config

from ...helpers import NAN, Scripted, files, incidents, said
from ...learner.learners import is_finite, spoil_gradient
from .envs import CutAtTimes, Glitchy
from .runs import add_bug, assert_cut_episodes_are_called_out, first_parameter, ppo, scored, weights


@pytest.mark.slow
def test_an_incident_from_another_node_reaches_the_driver_and_replays(build, tmp_path):
    class Own(RLlibCallback):
        def on_train_result(self, *, result, **_):
            result["own"] = result["nanguard"]["faults"]

    (tmp_path / "runner").mkdir()
    algorithm = build(guard_config(ppo(Glitchy, 1, home=str(tmp_path / "runner")).callbacks(Own)))
    with pytest.warns(ng.NanGuardWarning, match="The env returned NaN") as caught:
        result = algorithm.train()
    symptom, origin = (str(one.message) for one in caught if one.category is ng.NanGuardWarning)
    assert "Origin: " in origin and str(incidents()[0].path.absolute()) in symptom
    assert all(incident.origin for incident in incidents())
    (node,) = algorithm.env_runner_group.foreach_env_runner(
        lambda _: ray.get_runtime_context().get_node_id(), local_env_runner=False
    )
    assert node != ray.get_runtime_context().get_node_id()
    assert result["own"] == result["nanguard"]["by_kind"]["nan"] == 7
    assert [path.name for path in files()] == [p.name for p in files("runner/nanguard_incidents")]
    assert len(files()) == 5
    assert ng.replay(files()[-1]).reproduced and not ng.load(files()[-1]).withheld


@pytest.mark.slow
def test_without_guard_config_rllib_swallows_the_error(build):
    tune.register_env("strict", lambda config: ng.guard(Glitchy(config), on_fault="raise"))
    result = build(ppo("strict", 1).fault_tolerance(delay_between_env_runner_restarts_s=0)).train()
    assert not result.get("num_env_steps_sampled_lifetime")


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_guard_that_raises_stops_the_driver_with_our_message(build, runners):
    tune.register_env("creator", Glitchy)
    algorithm = build(guard_config(ppo("creator", runners), on_fault="raise"))
    with pytest.raises(ng.NanGuardError, match="NaN in observation") as caught:
        algorithm.train()
    assert str(files()[0].absolute()) in str(caught.value)


@pytest.mark.slow
def test_a_bug_in_a_remote_learner_is_traced_and_repeated_skips_stop_the_driver(build):
    config = ppo("Pendulum-v1").training(num_epochs=2).learners(num_learners=1)
    algorithm = build(guard_config(config))
    algorithm.learner_group.foreach_learner(lambda one: add_bug(one.module["default_policy"]))
    with pytest.warns(ng.NanGuardWarning, match=r"`SqrtBackward0`.*\n.*runs.py:"):
        algorithm.train()
    assert [incident.origin.operation for incident in incidents()] == ["SqrtBackward0"]
    with pytest.raises(ng.NanGuardError, match="updates were skipped"):
        for _ in range(2):
            algorithm.train()
    assert is_finite(weights(algorithm))
    assert incidents()[-1].response == "raised"


def test_max_skips_is_the_learners_limit(build):
    algorithm = build(guard_config(ppo("Pendulum-v1"), max_skips=2))
    spoil_gradient(first_parameter(algorithm), range(99))
    with pytest.raises(ng.NanGuardError, match="updates were skipped"):
        algorithm.train()


@pytest.mark.slow
def test_cut_episodes_on_an_evaluation_runner_are_called_out(build):
    tune.register_env("healthy", lambda _: Scripted())
    config = scored(ppo("healthy"), {"env": CutAtTimes}, runners=1)
    assert_cut_episodes_are_called_out(build(guard_config(config)))


def test_a_stopped_algorithm_has_its_own_methods_again(build):
    algorithm = build(guard_config(ppo("Pendulum-v1")))
    assert {"training_step", "cleanup"} <= vars(algorithm).keys()
    algorithm.stop()
    assert not {"training_step", "cleanup"} & vars(algorithm).keys()


class Centred(DefaultPPOTorchRLModule):
    """From its 20th call a mask's -inf goes through a later layer."""

    calls = 0

    def _forward(self, batch, **kwargs):
        out, self.calls = super()._forward(batch, **kwargs), self.calls + 1
        scores = out["action_dist_inputs"] + torch.tensor([1.0, self.calls < 20]).log()
        return out | {"action_dist_inputs": scores - scores.mean(-1, keepdim=True)}


@pytest.mark.parametrize("runners", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_nan_while_sampling_gets_a_verdict_and_its_line(build, runners):
    config = ppo("CartPole-v1", runners).rl_module(rl_module_spec=RLModuleSpec(Centred))
    algorithm = build(guard_config(config.fault_tolerance(delay_between_env_runner_restarts_s=0)))
    with said() as messages, contextlib.suppress(ValueError, RuntimeError):
        algorithm.train()
    (verdict,) = messages
    assert "self.calls < 20]).log()" in verdict and "input and weights were finite" in verdict


class Dividing(ConnectorV2):
    def __call__(self, *, batch, episodes, **_):
        for episode in episodes:
            episode.set_observations(new_data=np.full(4, NAN, np.float32), at_indices=-1)
        return batch


def test_a_connectors_nan_is_put_above_the_guard(build):
    config = ppo("CartPole-v1").env_runners(env_to_module_connector=lambda *_, **__: Dividing())
    with said() as messages, pytest.raises((ValueError, RuntimeError)):
        build(guard_config(config)).train()
    assert "has NaN in observation[0]. It was made above the guard" in messages[0]
