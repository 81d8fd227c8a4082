"""Old-stack IMPALA and APPO, whose sampler and learner thread share a model in the driver."""

import threading

import pytest
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig

from nanguard_env.integrations.rllib import guard_config

from ...learner.learners import is_finite
from .runs import diverging, train_until, weights

pytestmark = pytest.mark.slow

LONG = 120  # seconds, for what is sure to come
SET_UPS = {
    "IMPALA": lambda: diverging(IMPALAConfig),
    "APPO": lambda: diverging(APPOConfig),
    "as on GPUs": lambda: diverging(IMPALAConfig).resources(num_gpus=2, _fake_gpus=True),
}


def healthy(name):
    config = SET_UPS[name]().training(lr=1e-4, entropy_coeff=0, train_batch_size=32)
    return config.env_runners(num_envs_per_env_runner=2)


def interleave(policy, patience):
    """Have the sampler ask for a value in the middle of the first loss, which waits for that."""
    has_batch, has_fragment, in_loss, has_value = (threading.Event() for _ in range(4))
    learn, postprocess = policy.learn_on_loaded_batch, policy.postprocess_trajectory
    sampler = threading.current_thread()

    def learn_late(**arguments):
        has_batch.set()
        has_fragment.wait(LONG)
        return learn(**arguments)

    def after_forward_pass(*_):
        if threading.current_thread() is not sampler and not in_loss.is_set():
            in_loss.set()
            has_value.wait(patience)

    def postprocess_in_loss(*arguments, **keywords):
        if not has_batch.is_set():
            return postprocess(*arguments, **keywords)
        has_fragment.set()
        in_loss.wait(LONG)
        batch = postprocess(*arguments, **keywords)
        has_value.set()
        return batch

    policy.learn_on_loaded_batch, policy.postprocess_trajectory = learn_late, postprocess_in_loss
    policy.model._logits.register_forward_hook(after_forward_pass)
    return has_value


@pytest.mark.parametrize("name", SET_UPS)
def test_a_value_in_the_middle_of_a_loss_kills_the_learner_thread_bare(build, name, monkeypatch):
    causes = []
    monkeypatch.setattr(threading, "excepthook", lambda death: causes.append(death.exc_value))
    algorithm = build(healthy(name))
    interleave(algorithm.get_policy(), LONG)
    assert "The learner thread died" in str(train_until(algorithm, 5000)[1])
    assert "is invalid for input of size" in str(causes[0])


@pytest.mark.parametrize("name", SET_UPS)
def test_it_waits_for_the_loss_guarded(build, name):
    algorithm = build(guard_config(healthy(name)))
    has_value = interleave(algorithm.get_policy(), 0.5)
    assert any(algorithm.train()["nanguard"]["updates"] > 2 for _ in range(200))
    assert has_value.is_set() and is_finite(weights(algorithm))
