import pytest
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import nanguard_env as ng

from ..batch.tensors.simulators import Rsl
from ..helpers import incidents
from ..rsl_rl_runs import train_guarded


class Walkers(Rsl):
    def get_observations(self):
        return TensorDict({"policy": self.x.clone()}, [self.num_envs])

    def step(self, actions):
        result = super().step(actions)
        self.extras["final_obs"] = TensorDict({"policy": self.last}, [self.num_envs])
        return result


def train_cfg():
    model = {"class_name": "MLPModel", "hidden_dims": [8]}
    return {
        "algorithm": {"class_name": "PPO"},
        "actor": model | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": model,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "num_steps_per_env": 16,
        "save_interval": 100,
    }


def test_ppo_dies_bare_and_trains_guarded():
    with pytest.raises((ValueError, RuntimeError), match=r"NaN|std"):
        OnPolicyRunner(Walkers({5: 1}), train_cfg()).learn(3)
    torch.manual_seed(0)
    faults = {step: step % 4 for step in range(5, 60, 7)}
    runner, models = train_guarded(Walkers(faults), train_cfg(), 4)
    assert all(weights.isfinite().all() for weights in models.parameters())
    assert ng.stats(runner.env)["cut"] >= 4
    assert isinstance(runner.env.step(torch.zeros(4, 2))[3]["final_obs"], TensorDict)


def test_a_bad_gradient_is_skipped():
    runner, models = train_guarded(Walkers(), train_cfg(), 1)
    weights = next(runner.alg.critic.parameters())
    factors = iter([torch.nan])
    weights.register_hook(lambda gradient: gradient * next(factors, 1))
    with pytest.warns(ng.NanGuardWarning, match="In the learner"):
        runner.learn(1)
    assert all(weights.isfinite().all() for weights in models.parameters())
    assert (incidents()[0].response, ng.stats(runner.env)["faults"]) == ("skipped", 0)
