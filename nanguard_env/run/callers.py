"""Whether a call of an env comes from a part of this package that the script itself has used."""

import itertools
import os
import sys
import traceback
from typing import Literal

from ..user_code import PACKAGE
from . import stand_ins

_GUARDS, _TOOLS = ("core", "batch", "adapters"), ("check", "replay")


def own_caller() -> Literal["guard", "tool"] | None:
    """A guard keeps an env for good. A tool, which is `check` or `replay`, only borrows it."""
    stack = traceback.walk_stack(sys._getframe())  # noqa: SLF001
    files = (frame.f_code.co_filename for frame, _ in stack)
    outer = itertools.dropwhile(lambda file: file != stand_ins.__file__, files)
    ours = (file.removeprefix(PACKAGE) for file in outer if file.startswith(PACKAGE))
    folders = {file.partition(os.sep)[0] for file in ours}
    if folders.intersection(_TOOLS):
        return "tool"
    return "guard" if folders.intersection(_GUARDS) else None
