"""One test for each thing that Ray does not promise. An upgrade that changes one fails here."""

import inspect
import pickle
import threading

import gymnasium as gym
import pytest
import ray
import torch
from gymnasium.spaces import Tuple
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.appo.appo_torch_policy import APPOTorchPolicy
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.evaluation.postprocessing import compute_bootstrap_value
from ray.rllib.policy.sample_batch import SampleBatch

from nanguard_env.libraries import ray as insides

from ..helpers import FREE, UNIT, ZERO, Scripted
from ..integrations.rllib.cluster import head_node
from ..integrations.rllib.envs import Team
from ..integrations.rllib.runs import SMALL, on_old_stack, ppo


def assert_it_is_a_store():
    for key in (b"test/b", b"test/a", b"other/test/a"):
        insides.put(key, b"old")
    insides.put(b"test/a", b"new")
    assert insides.keys(b"test/") == [b"test/a", b"test/b"]
    insides.delete(b"test/b")
    assert (insides.get(b"test/a"), insides.get(b"test/b")) == (b"new", None)


def test_the_store_without_a_cluster():
    assert not ray.is_initialized()
    assert_it_is_a_store()


@pytest.mark.parametrize("name", ["registered", Scripted, "tests.helpers.Scripted"])
def test_global_registry_and_each_other_way_to_name_an_env(name):
    tune.register_env("registered", Scripted)
    assert type(insides.env_maker(name)(EnvContext({}, 0))) is Scripted


def test_an_env_maker_travels_by_value_and_with_its_spec():
    gym.register("Travelling-v0", Scripted)
    pickled = ray.cloudpickle.dumps(insides.env_maker("Travelling-v0"))
    del gym.registry["Travelling-v0"]
    assert pickle.loads(pickled)({"length": 3}).unwrapped.length == 3
    assert pickle.loads(pickled) is not pickle.loads(pickled)  # as it would be, by reference


def test_agent_ids():
    grouped, other = Team().with_agent_groups({"both": ["a", "b"]}, Tuple([FREE] * 2)), Team()
    insides.copy_agent_ids(grouped, other)
    assert other.get_agent_ids() == {"both"}


def test_model_config():
    assert insides.own_model_config(PPOConfig().rl_module(model_config=SMALL)) == SMALL


def test_rl_module_spec():
    spec = RLModuleSpec()
    assert insides.own_module_spec(PPOConfig()) is None
    assert insides.own_module_spec(PPOConfig().rl_module(rl_module_spec=spec)) is spec


def test_learner_class():
    config = PPOConfig()
    insides.set_learner_class(config, int)
    assert config.learner_class is int


def learner(config):
    return config.build_learner(env=Scripted())


def test_params_has_the_keys_of_the_gradients():
    one = learner(ppo(Scripted))
    weights = list(one.module["default_policy"].parameters())
    gradients = one.compute_gradients({"default_policy": sum(w.sum() for w in weights)})
    assert {insides.learner_parameters(one)[key] for key in gradients} == set(weights)


def test_grad_scalers():
    scaler = torch.amp.GradScaler("cpu")
    scaled = learner(ppo(Scripted).experimental(_torch_grad_scaler_class=lambda: scaler))
    scaled.compute_gradients({"default_policy": torch.ones((), requires_grad=True)})
    assert insides.gradient_scalers(scaled) == [scaler]
    assert insides.gradient_scalers(learner(ppo(Scripted))) == []


def test_the_source_tells_what_torch_skip_nan_gradients_does():
    one = learner(ppo(Scripted).framework(torch_skip_nan_gradients=True))
    weight = next(one.module["default_policy"].parameters())
    one.apply_gradients({one.get_param_ref(weight): torch.full_like(weight, torch.nan)})
    assert insides.steps_on_nan_if_told_to_skip() == weight.isnan().any()


def test_a_failed_runner_reads_its_delay_from_its_config():
    runner = SingleAgentEnvRunner(config=ppo("Pendulum-v1"))
    runner.config.freeze()
    assert runner.config.delay_between_env_runner_restarts_s > 0
    insides.exit_at_once_on_failure(runner)
    assert runner.config.delay_between_env_runner_restarts_s == 0
    assert "self.config.delay_between_env_runner_restarts_s" in inspect.getsource(runner.apply)


def old_policy(**resources):
    config = on_old_stack(APPOConfig()).env_runners(rollout_fragment_length=16)
    config.resources(**{"num_gpus": 0, **resources})
    return APPOTorchPolicy(FREE, UNIT, config.to_dict())


def test_optimizers():
    policy = old_policy()
    (optimizer,) = insides.policy_optimizers(policy)
    assert set(optimizer.param_groups[0]["params"]) == set(policy.model.parameters())


def test_the_sampler_asks_for_value_and_gets_it_under_the_policys_lock():
    policy, is_free = old_policy(), []

    def try_the_lock():
        is_free.append(policy._lock.acquire(blocking=False))
        if is_free[-1]:
            policy._lock.release()

    def from_another_thread(*_):
        thread = threading.Thread(target=try_the_lock)
        thread.start()
        thread.join()

    def bootstrap():
        step = {"obs": FREE.sample(), "new_obs": FREE.sample(), "actions": ZERO, "rewards": 0.0}
        step |= {"terminateds": False, "vf_preds": 0.0}
        compute_bootstrap_value(SampleBatch({name: [one] for name, one in step.items()}), policy)

    policy.model._logits.register_forward_hook(from_another_thread)
    bootstrap()
    insides.keep_sampler_out_of_loss(policy)
    bootstrap()
    assert is_free == [True, False]  # once Ray takes the lock itself, ours can go
    assert type(policy._lock) is type(threading.RLock())


@pytest.mark.parametrize("is_fake", [True, False])
def test_an_update_takes_the_lock_unless_its_losses_have_threads_of_their_own(is_fake):
    policy = old_policy(num_gpus=2, _fake_gpus=True)
    policy.config["_fake_gpus"] = is_fake
    insides.keep_sampler_out_of_loss(policy)
    assert ("learn_on_loaded_batch" in vars(policy)) == is_fake


@pytest.mark.slow
def test_internal_kv():
    with head_node():
        assert_it_is_a_store()
