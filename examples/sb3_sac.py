"""Stable-Baselines3 SAC on an env whose unbounded actions it would refuse."""

from runaway_point import RunawayPoint
from stable_baselines3 import SAC

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback

env = ng.guard(RunawayPoint(), action_bounds=(-1, 1))
model = SAC("MlpPolicy", env, seed=0).learn(400, callback=NanGuardCallback())
print(ng.stats(env))
