"""REINFORCE in a plain torch loop, with the env and the optimizer guarded."""

import torch
from runaway_point import RunawayPoint

import nanguard_env as ng
from nanguard_env.integrations.torch import guard_optimizer

torch.manual_seed(0)
env = ng.guard(RunawayPoint(), action_bounds=(-1, 1))
model = torch.nn.Linear(1, 1)
model.log_std = torch.nn.Parameter(torch.zeros(1))
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
watch = guard_optimizer(optimizer, model, env=env, max_log_std=2)

for episode in range(30):
    observation, _ = env.reset(seed=episode)
    log_probs, total, ended = [], 0.0, False
    while not ended and len(log_probs) < 200:
        mean = model(torch.tensor(observation, dtype=torch.float32))
        policy = torch.distributions.Normal(mean, model.log_std.exp())
        action = policy.sample()
        log_probs.append(policy.log_prob(action))
        observation, reward, terminated, truncated, _ = env.step(action.numpy())
        total, ended = total + reward, terminated or truncated
    optimizer.zero_grad()
    (-total * torch.cat(log_probs).mean()).backward()
    optimizer.step()
print(ng.stats(env), watch.stats())
