"""What `guard_config` takes, carries over and refuses."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec
from ray.tune.search.variant_generator import generate_variants

import nanguard_env as ng
from nanguard_env.integrations.rllib import guard_config

from ...helpers import FREE, Scripted, bad
from ...learner.learners import spoil_gradient
from .envs import Glitchy
from .runs import first_parameter, on_old_stack, ppo

VALVE = Box(0, 10, (2,))


@pytest.mark.parametrize("name", ["Glitchy-v0", "creator", "guarded creator"])
def test_each_way_to_name_an_env(build, name):
    gym.register("Glitchy-v0", Scripted, kwargs={"script": {3: bad()}})
    tune.register_env("creator", Glitchy)
    tune.register_env("guarded creator", lambda config: ng.guard(Glitchy(config)))
    config = ppo(name)
    assert build(guard_config(config)).train()["nanguard"]["faults"] == 7
    assert isinstance(config.env, str)


@pytest.mark.parametrize("form", ["PolicySpec", "tuple", "RLModuleSpec", "[-1, 1]"])
def test_a_config_that_names_an_action_space_is_rescaled_once(build, form):
    tune.register_env("valve", lambda _: Scripted(action_space=VALVE))
    config = ppo("valve")
    if form == "RLModuleSpec":
        config.rl_module(rl_module_spec=RLModuleSpec(action_space=VALVE))
    else:
        parts = None, FREE, Box(-1, 1, (2,)) if form == "[-1, 1]" else VALVE, {}
        spec = parts if form == "tuple" else PolicySpec(*parts)
        on_old_stack(config).multi_agent(policies={"default_policy": spec})
    algorithm = build(guard_config(config))
    algorithm.train()
    env = algorithm.env_runner.env.unwrapped
    assert np.mean(getattr(env, "envs", [env])[0].unwrapped.received) == pytest.approx(5, abs=1)


class AtariEnv(Scripted):
    """RLlib knows an Atari env by its text and its images."""

    def __init__(self):
        super().__init__(observation_space=Box(0, 255, (4, 4, 3), np.uint8))

    def __str__(self):
        return "<AtariEnv<ALE/Stub-v0>>"


def test_an_atari_env_is_still_known_as_one():
    gym.register("ALE/Stub-v0", AtariEnv)
    for env, is_atari in {"ALE/Stub-v0": True, "Pendulum-v1": False}.items():
        config = on_old_stack(ppo(env))
        assert (guard_config(config).is_atari, config.is_atari) == (is_atari, is_atari)
    with pytest.raises(ValueError, match="both kinds"):
        guard_config(on_old_stack(ppo(tune.grid_search(["ALE/Stub-v0", "Pendulum-v1"]))))


@pytest.mark.parametrize("search", [tune.grid_search, tune.choice])
@pytest.mark.slow
def test_each_env_of_a_search_is_guarded(build, search):
    config = guard_config(ppo(search(["Pendulum-v1", Glitchy])))
    variants = generate_variants({"env": config.env}, random_state=0)
    envs = {variant["env"] for _, variant in variants} | {*getattr(config.env, "categories", ())}
    counts = [build(config.copy().environment(env)).train()["nanguard"] for env in envs]
    assert sorted((one["faults"], one["steps"] > 50) for one in counts) == [(0, True), (7, True)]
    with pytest.raises(ValueError, match="guarded already"):
        guard_config(config)


def test_max_log_std_keeps_a_search_over_model_configs():
    sizes = [{"fcnet_hiddens": [8]}, {"fcnet_hiddens": [16]}]
    config = guard_config(
        ppo(Glitchy).rl_module(model_config=tune.grid_search(sizes)), max_log_std=2
    )
    assert config._model_config == tune.grid_search([s | {"log_std_clip_param": 2} for s in sizes])


@pytest.mark.parametrize("several", [False, True], ids=["RLModuleSpec", "MultiRLModuleSpec"])
@pytest.mark.slow
def test_max_log_std_holds_under_a_module_spec(build, several):
    spec = own = RLModuleSpec(model_config=DefaultModelConfig(fcnet_hiddens=[8]))
    spec = MultiRLModuleSpec(rl_module_specs={"default_policy": spec}) if several else spec
    config = ppo("Pendulum-v1").rl_module(rl_module_spec=spec)
    config.training(minibatch_size=8, num_epochs=4, entropy_coeff=100, lr=0.05, use_kl_loss=False)
    algorithm = build(guard_config(config, max_log_std=2))
    assert max(algorithm.train()["nanguard"]["log_std"] for _ in range(2)) == 2
    assert own.model_config.log_std_clip_param == 20


def test_torch_skip_nan_gradients_does_the_opposite_and_is_refused(build):
    config = ppo("Pendulum-v1").framework(torch_skip_nan_gradients=True)
    algorithm = build(config.copy().training(minibatch_size=64))
    spoil_gradient(first_parameter(algorithm), [1])
    with pytest.raises((ValueError, RuntimeError), match=r"nan|std >= 0"):
        for _ in range(2):
            algorithm.train()
    with pytest.raises(ng.NanGuardError, match="opposite of its name"):
        guard_config(config)


def test_restart_is_refused_since_each_env_has_a_guard_of_its_own():
    with pytest.raises(ValueError, match="restart= is for a batch"):
        guard_config(PPOConfig().environment("CartPole-v1"), restart=print)
