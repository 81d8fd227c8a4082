"""The package's error and warning."""

import itertools
import re
import sys
import traceback
import warnings
from types import FrameType
from typing import Any

from .readable import printable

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
    from .user_code import file_of, is_library  # the command starts without Gymnasium

    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())]  # noqa: SLF001
    own = (frame for frame in frames if not is_library(file_of(frame)))
    others = (frame for frame in frames if not _is_of_a_wrapper(frame))  # as in a worker
    frame = next(itertools.chain(own, others), frames[-1])
    level = frames.index(frame) + 1
    try:
        warnings.warn(printable(message), NanGuardWarning, stacklevel=level)
    except NanGuardWarning as warning:
        action = chosen_action(str(warning), frame.f_globals.get("__name__", ""))
        if action == "error":
            raise
        if action != "ignore":
            warnings.showwarning(warning, NanGuardWarning, frame.f_code.co_filename, frame.f_lineno)


def _is_of_a_wrapper(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").startswith(("nanguard_env.", "gymnasium."))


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
