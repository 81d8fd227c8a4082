"""The package's error and warning."""

import sys
import warnings


class NanGuardError(ValueError):
    """A fault that stops the run, or an incident file that cannot be read."""

    __module__ = "nanguard_env"


class NanGuardWarning(UserWarning):
    """A fault that the run survived, or a set-up that invites one."""

    __module__ = "nanguard_env"


def warn(message: str) -> None:
    """Warn, at the nearest line of the caller's own."""
    level, frame = 1, sys._getframe()  # noqa: SLF001
    wrappers = ("nanguard_env.", "gymnasium.")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(wrappers):
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), NanGuardWarning, stacklevel=level)


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
