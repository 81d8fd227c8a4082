"""What a fault is, how one is found, and what is done about it."""
