"""Small configs, and what the tests do with the algorithms that they build."""

import warnings
from pathlib import Path

import pytest
import torch
from ray.rllib.algorithms.ppo import PPOConfig

import nanguard_env as ng

from ...helpers import said

SMALL = {"fcnet_hiddens": [16]}


def ppo(env, runners=0, **env_config):
    config = PPOConfig().environment(env, env_config=env_config).debugging(seed=0)
    config.env_runners(num_env_runners=runners).rl_module(model_config=SMALL)
    return config.training(train_batch_size_per_learner=64, minibatch_size=32, num_epochs=1)


def on_old_stack(config):
    config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
    return config.training(train_batch_size=64, model=SMALL)


def diverging(config_class, old_stack=True):
    """A healthy env, and an entropy bonus that nothing opposes. It overflows in 20 updates."""
    config = config_class().environment("MountainCarContinuous-v0").debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=16, rollout_fragment_length=16)
    config.training(entropy_coeff=0.1, lr=0.1).reporting(min_time_s_per_iteration=0)
    model = SMALL | {"fcnet_activation": "relu"}
    if old_stack:
        on_old_stack(config).resources(num_gpus=0)
        config.training(learner_queue_size=1)  # or the sampler may be thousands of steps ahead
        return config.training(train_batch_size=256, model=model)
    config.learners(num_learners=0)
    return config.training(train_batch_size_per_learner=256).rl_module(model_config=model)


def scored(config, evaluation_config, runners=0):
    sizes = {"evaluation_duration": 6, "evaluation_num_env_runners": runners}
    return config.evaluation(evaluation_interval=1, evaluation_config=evaluation_config, **sizes)


def train_until(algorithm, steps):
    """The steps sampled, the error that ended the run, and the first warning with its step."""
    sampled, warned = 0, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            while sampled < steps:
                sampled = algorithm.train().get("num_env_steps_sampled_lifetime", sampled)
                ours = [w for w in caught if w.category is ng.NanGuardWarning]
                warned = warned or (ours and (sampled, str(ours[0].message)))
        except (ValueError, RuntimeError) as error:
            return sampled, error, warned
    return sampled, None, warned


def weights(algorithm):
    if algorithm.config.enable_rl_module_and_learner:
        return algorithm.learner_group.get_weights()
    return algorithm.get_weights()


def first_parameter(algorithm):
    return next(algorithm.learner_group._learner.module["default_policy"].parameters())


def saved(algorithm, name="saved"):
    path = str(Path(name).absolute())
    algorithm.save(path)
    return path


def add_bug(model):
    def root_of_zero(layer, _, output):
        return output + (output - output.detach()).square().sqrt()

    linear = next(one for one in model.modules() if isinstance(one, torch.nn.Linear))
    linear.register_forward_hook(root_of_zero)


def assert_cut_episodes_are_called_out(algorithm):
    """For one that trains on a healthy env, and is scored on `CutAtTimes`."""
    with said() as messages:
        result = [algorithm.train() for _ in range(2)][-1]
    assert sum("cut an evaluation episode short" in message for message in messages) == 1
    for part, is_flattered in ((result, False), (result["evaluation"], True)):
        figures = part["env_runners"] | part["env_runners"].get("custom_metrics", {})
        assert figures["episode_return_clean_mean"] == pytest.approx(-5.5)
        assert (figures["episode_return_mean"] > -5) == is_flattered
