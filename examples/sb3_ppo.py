"""Stable-Baselines3 PPO on an env whose unbounded actions it would refuse."""

from runaway_point import RunawayPoint
from stable_baselines3 import PPO

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback

env = ng.guard(RunawayPoint(), action_bounds=(-1, 1))
model = PPO("MlpPolicy", env, seed=0).learn(4096, callback=NanGuardCallback())
print(ng.stats(env))
