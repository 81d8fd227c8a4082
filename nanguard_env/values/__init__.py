"""Values, whatever their space: as arrays of numbers, and as packed copies."""
