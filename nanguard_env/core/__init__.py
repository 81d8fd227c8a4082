"""The guard, for one env, several agents and a batch."""
