"""Keeps the user's code from acting on the world while replay or check runs it."""

from .open_files import take_over
from .scope import outside, shield_process, shielded
from .state import callers, stop_if_denied
