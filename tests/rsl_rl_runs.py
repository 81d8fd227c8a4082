"""Training with rsl_rl, with the guards written into the script."""

import torch
from rsl_rl.runners import OnPolicyRunner

import nanguard_env as ng
from nanguard_env.integrations.torch import guard_optimizer


def train_guarded(env, train_cfg, iterations):
    """Returns the runner and its models."""
    env = ng.guard(env)
    runner = OnPolicyRunner(env, train_cfg, device=env.device)
    models = torch.nn.ModuleDict({"actor": runner.alg.actor, "critic": runner.alg.critic})
    guard_optimizer(runner.alg.optimizer, models, env=env)
    runner.learn(iterations, init_at_random_ep_len=True)
    return runner, models
