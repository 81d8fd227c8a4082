"""Finding the line that first made a bad value."""
