"""Catch, record and replay the NaNs that kill RL runs."""

import importlib
import sys
import types
from typing import TYPE_CHECKING, Any

from . import last_words
from .version import __version__

if TYPE_CHECKING:
    from .check.run import CheckResult, check
    from .compose import guard, stats
    from .errors import NanGuardError, NanGuardWarning
    from .faults import Fault
    from .incidents import Incident, load
    from .origin import Origin
    from .registration import register
    from .replay.run import replay
    from .replay.verdict import ReplayResult
    from .wrappers import (
        CheckFinite,
        ClampAction,
        ClampObservation,
        NormalizeAction,
        RecordIncidents,
    )

__all__ = ["CheckFinite", "CheckResult", "ClampAction", "ClampObservation", "Fault", "Incident"]
__all__ += ["NanGuardError", "NanGuardWarning", "NormalizeAction", "Origin", "RecordIncidents"]
__all__ += ["ReplayResult", "__version__", "check", "guard", "load", "register", "replay", "stats"]

# Each module is imported when one of its names is first used.
_NAMES = {
    "check.run": ["CheckResult", "check"],
    "compose": ["guard", "stats"],
    "errors": ["NanGuardError", "NanGuardWarning"],
    "faults": ["Fault"],
    "incidents": ["Incident", "load"],
    "origin": ["Origin"],
    "registration": ["register"],
    "replay.run": ["replay"],
    "replay.verdict": ["ReplayResult"],
    "wrappers": [
        "CheckFinite",
        "ClampAction",
        "ClampObservation",
        "NormalizeAction",
        "RecordIncidents",
    ],
}


class _Package(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        for module, names in _NAMES.items():
            if name in names:
                public = getattr(importlib.import_module(f"{__name__}.{module}"), name)
                setattr(self, name, public)
                return public
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the folders check/ and replay/ would hide the functions of the same names.
        if not (name in __all__ and isinstance(value, types.ModuleType)):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *__all__})

    def __reduce__(self) -> tuple[object, ...]:
        return importlib.import_module, (__name__,)  # cloudpickle knows only plain modules


sys.modules[__name__].__class__ = _Package
last_words.install()
