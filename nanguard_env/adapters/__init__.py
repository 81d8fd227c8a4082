"""The same guard for batches and multi-agent envs. Each module is loaded only when used."""
