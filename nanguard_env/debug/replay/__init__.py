"""Running an incident again."""
