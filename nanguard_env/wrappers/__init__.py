"""The five Gymnasium wrappers."""

from .check_finite import CheckFinite
from .clamp_action import ClampAction
from .clamp_observation import ClampObservation
from .normalize_action import NormalizeAction
from .record_incidents import RecordIncidents
