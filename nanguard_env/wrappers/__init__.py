"""The five Gymnasium wrappers."""
