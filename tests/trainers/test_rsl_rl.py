import pytest
import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict

import nanguard_env as ng

from ..batch.tensors.simulators import Rsl
from ..helpers import incidents
from ..test_docs import snippets

RECIPE = snippets("docs/simulators.md")[0]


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


def test_ppo_dies_bare_and_trains_with_the_recipe():
    with pytest.raises((ValueError, RuntimeError), match=r"NaN|std"):
        OnPolicyRunner(Walkers({5: 1}), train_cfg()).learn(3)
    torch.manual_seed(0)
    faults = {step: step % 4 for step in range(5, 60, 7)}
    exec(RECIPE, names := {"env": Walkers(faults), "train_cfg": train_cfg(), "iterations": 4})
    assert all(weights.isfinite().all() for weights in names["models"].parameters())
    assert ng.stats(names["env"])["cut"] >= 4
    assert isinstance(names["env"].step(torch.zeros(4, 2))[3]["final_obs"], TensorDict)


def test_the_recipe_skips_a_bad_gradient():
    exec(RECIPE, names := {"env": Walkers(), "train_cfg": train_cfg(), "iterations": 1})
    weights = next(names["runner"].alg.critic.parameters())
    factors = iter([torch.nan])
    weights.register_hook(lambda gradient: gradient * next(factors, 1))
    with pytest.warns(ng.NanGuardWarning, match="In the learner"):
        names["runner"].learn(1)
    assert all(weights.isfinite().all() for weights in names["models"].parameters())
    assert (incidents()[0].response, ng.stats(names["env"])["faults"]) == ("skipped", 0)
