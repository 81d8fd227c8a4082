"""Catch, record and replay the NaNs that kill RL runs."""

from .checks.fault import Fault
from .compose import guard, stats
from .debug.check.run import CheckResult, check
from .debug.origin.result import Origin
from .debug.replay.run import ReplayResult, replay
from .errors import NanGuardError, NanGuardWarning
from .incidents.format import load
from .incidents.incident import Incident
from .registration import register
from .version import __version__
from .wrappers.check_finite import CheckFinite
from .wrappers.clamp_action import ClampAction
from .wrappers.clamp_observation import ClampObservation
from .wrappers.normalize_action import NormalizeAction
from .wrappers.record_incidents import RecordIncidents

__all__ = [
    "CheckFinite",
    "CheckResult",
    "ClampAction",
    "ClampObservation",
    "Fault",
    "Incident",
    "NanGuardError",
    "NanGuardWarning",
    "NormalizeAction",
    "Origin",
    "RecordIncidents",
    "ReplayResult",
    "__version__",
    "check",
    "guard",
    "load",
    "register",
    "replay",
    "stats",
]
