"""The back end that traces the user's Python, by recompiling the functions that run."""
