"""The journal of an episode, the incident file, and the folder on disk."""
