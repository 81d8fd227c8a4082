"""The screen for tensors, which stay on their device until a step is in doubt."""
