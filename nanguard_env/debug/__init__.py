"""Replaying an incident, finding its origin, searching for faults, and reporting."""
