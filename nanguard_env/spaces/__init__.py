"""Pure functions of a space: its fields, finite bounds, and maps of actions."""
