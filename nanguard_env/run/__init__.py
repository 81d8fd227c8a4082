"""`nanguard run`: starting a script, and guarding its envs and learners where they stand."""
