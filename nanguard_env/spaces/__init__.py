"""Pure functions of a space: its fields, finite bounds, and maps of actions."""

from .actions import ActionMap, Rescale, action_map, unchanged, unit_action_space
from .bounds import healthy_range, is_unbounded, real_bounds
from .fields import Path, boxes, children, get, leaves, replace, require_known_fields, walk
from .rows import row_of, with_rewards, with_rows
