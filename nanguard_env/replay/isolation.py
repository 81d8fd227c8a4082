"""Running the user's env so that the caller, and the caller's other threads, notice nothing."""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..capture import GLOBALS, state_of
from ..errors import NanGuardWarning, filters_in_force
from .rebuild.closing import collect_released
from .rebuild.scripts import forgetting_scripts
from .shield import shielded


@contextlib.contextmanager
def isolated(allow_outside: bool) -> Iterator[None]:
    """Silences this thread's warnings, shields the world, and puts the global generators back."""
    thread = threading.get_ident()
    with contextlib.ExitStack() as stack:
        for name, generator in GLOBALS.items():
            if name != "torch" or "torch" in sys.modules:
                stack.callback(generator.set_state, state_of(name, *generator.snapshot()))
        stack.callback(os.chdir, os.getcwd())
        stack.enter_context(_filter("ignore", lambda _: threading.get_ident() == thread))
        if not allow_outside:
            stack.enter_context(shielded())
        stack.callback(collect_released)
        stack.enter_context(forgetting_scripts())
        yield


class Strictness:
    """Within `applied`, float errors and warnings raise as they did in a recorded run."""

    def __init__(self, conditions: dict[str, Any] | None) -> None:
        modes = dict((conditions or {}).get("errstate", {})).items()
        self._errstate: Any = {k: v if v in ("raise", "warn") else "ignore" for k, v in modes}
        self._filters = list((conditions or {}).get("filters", ()))
        self._thread: int | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for raises, message, name, module in reversed(self._filters):
                action = "error" if raises else "ignore"
                stack.enter_context(_filter(action, self._matcher(name), message, module))
            yield

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self._thread = threading.get_ident()
        try:
            with np.errstate(**self._errstate):
                yield
        finally:
            self._thread = None

    def _matcher(self, name: str) -> Callable[[type], bool]:
        def matches(category: type) -> bool:
            is_named = any(base.__name__ == name for base in category.__mro__)
            is_now = self._thread == threading.get_ident()
            return is_now and is_named and category is not NanGuardWarning

        return matches


@contextlib.contextmanager
def _filter(
    action: Any, matches: Callable[[type], bool], message: str = "", module: str = ""
) -> Iterator[None]:
    """Filters are shared by all threads, but a category can choose when it matches."""
    choosing = type("Choosing", (type,), {"__subclasscheck__": lambda _, kind: matches(kind)})
    category = choosing("Chosen", (Warning,), {})
    warnings.filterwarnings(action, message, category, module)
    filters = filters_in_force()
    try:
        yield
    finally:
        filters[:] = [one for one in filters if one[2] is not category]
