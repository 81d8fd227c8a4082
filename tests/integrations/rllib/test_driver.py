"""What reaches the driver. Each remote runner or learner takes seconds to start."""

import pytest
import ray
from ray import tune
from ray.rllib.callbacks.callbacks import RLlibCallback

import nanguard_env as ng
from nanguard_env.integrations.rllib import guard_config

from ...helpers import Scripted, files, incidents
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
    with pytest.warns(ng.NanGuardWarning, match="On an env runner, the env returned NaN"):
        result = algorithm.train()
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
