"""Catch, record and replay the NaNs that kill RL runs."""

from .checks import Fault
from .compose import guard, stats
from .debug.check.run import CheckResult, check
from .debug.replay.run import replay
from .debug.replay.verdict import ReplayResult
from .errors import NanGuardError, NanGuardWarning
from .incidents import Incident, Origin, load
from .registration import register
from .version import __version__
from .wrappers import CheckFinite, ClampAction, ClampObservation, NormalizeAction, RecordIncidents

__all__ = ["CheckFinite", "CheckResult", "ClampAction", "ClampObservation", "Fault", "Incident"]
__all__ += ["NanGuardError", "NanGuardWarning", "NormalizeAction", "Origin", "RecordIncidents"]
__all__ += ["ReplayResult", "__version__", "check", "guard", "load", "register", "replay", "stats"]
