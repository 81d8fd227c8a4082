"""Pure functions of a space: its fields, finite bounds, affine maps, and copies of values."""
