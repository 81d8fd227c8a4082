"""Replaying an incident, finding its origin, hunting for faults, and reporting."""
