"""Searching for an env's faults before training does."""
