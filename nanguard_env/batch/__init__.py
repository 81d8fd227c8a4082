"""The guard around a whole batch of envs."""
