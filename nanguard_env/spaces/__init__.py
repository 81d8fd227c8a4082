"""Pure functions of a space: its fields, finite bounds, and maps of actions."""

from .actions import ActionMap, Rescale, action_map, unchanged, unit_action_space
from .bounds import healthy_range, is_huge, is_unbounded, real_bounds, unchosen_huge_fields
from .fields import (
    Keys,
    boxes,
    children,
    get,
    leaves,
    replace,
    require_known_fields,
    unpack_as,
    walk,
    with_own_keys,
)
