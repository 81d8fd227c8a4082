"""The guard for one env and for several agents, and what the batch's guard shares with them."""
