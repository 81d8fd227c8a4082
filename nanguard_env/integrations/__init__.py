"""The trainer's side. Each module imports its library, and is loaded only when used."""
