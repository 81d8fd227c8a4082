"""The package's error and warning."""

import re
import sys
import warnings
from typing import Any

ENV_FORMS = "an id, module:id, module:callable or script.py:name"  # for errors, and the help


class NanGuardError(ValueError):
    """A fault that stops the run, or an incident file that cannot be read."""

    __module__ = "nanguard_env"


class NanGuardWarning(UserWarning):
    """A fault that the run survived, or a set-up that invites one."""

    __module__ = "nanguard_env"


def warn(message: str) -> None:
    """Warn, at the nearest line of the caller's own.

    Some packages turn all warnings into errors on import. Only a filter that names ours may.
    """
    level, frame = 1, sys._getframe()  # noqa: SLF001
    wrappers = ("nanguard_env.", "gymnasium.")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(wrappers):
        level, frame = level + 1, frame.f_back
    try:
        warnings.warn(printable(message), NanGuardWarning, stacklevel=level)
    except NanGuardWarning as warning:
        action = chosen_action(str(warning), frame.f_globals.get("__name__", ""))
        if action == "error":
            raise
        if action != "ignore":
            warnings.showwarning(warning, NanGuardWarning, frame.f_code.co_filename, frame.f_lineno)


def chosen_action(message: str, module: str = "") -> str | None:
    """What the first filter that names our category does with this message."""
    for action, text, category, place, _ in filters_in_force():
        fits = re.match(text or "", message) and re.match(place or "", module)
        if category is NanGuardWarning and fits:
            return action
    return None


def filters_in_force() -> list[Any]:
    """The list of warning filters itself. From Python 3.14 a context may have its own."""
    in_context = getattr(warnings, "_get_filters", None)
    return in_context() if in_context else vars(warnings)["filters"]


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
