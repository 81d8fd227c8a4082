"""The `nanguard` command."""
