"""Catch, record and replay the NaNs that kill RL runs."""

from .compose import guard, stats
from .errors import NanGuardError, NanGuardWarning
from .incidents.format import load
from .registration import register
from .version import __version__
from .wrappers.check_finite import CheckFinite
from .wrappers.clamp_action import ClampAction
from .wrappers.clamp_observation import ClampObservation
from .wrappers.normalize_action import NormalizeAction
from .wrappers.record_incidents import RecordIncidents
