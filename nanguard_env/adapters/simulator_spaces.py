"""The spaces and the observation terms of a simulator, which may have no Gymnasium spaces."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..options import Options, magnitude_limit
from ..spaces.fields import map_boxes
from ..stack import is_rsl, outermost

_WIDEST = 1e36  # a bound that still counts as real


def observation_space(env: Any) -> Space | None:
    """That of one sub-env. An rsl_rl env declares none, whatever it wraps."""
    declared = outermost(env, "single_observation_space")
    return None if declared is None or is_rsl(env) else _as_gymnasium(declared)


def action_space(env: Any, options: Options) -> Space:
    """That of one sub-env. Its declared bounds are not meant, so only `action_bounds` counts.

    Without that option, the bounds are those beyond which an action is a fault.
    """
    declared = outermost(env, "single_action_space")
    space = _free((env.num_actions,)) if is_rsl(env) else _as_gymnasium(declared)

    def opened(name: str, box: spaces.Box) -> spaces.Box:
        if box.low.dtype.kind != "f":
            return box
        most = min(magnitude_limit(options, name), _WIDEST)
        most = most if options.action_bounds == "auto" or options.keeps_actions else np.inf
        return spaces.Box(-most, most, box.shape, box.low.dtype.type)

    return map_boxes(space, "action", opened)


def observation_terms(env: object) -> dict[str, list[str]]:
    """By field, the term of each element along its last axis."""
    manager = outermost(env, "observation_manager")
    names, shapes = (getattr(manager, name, {}) for name in ("active_terms", "group_obs_term_dim"))
    return {
        f"observation.{group}": [
            str(name)
            for name, shape in zip(names[group], shapes[group], strict=False)
            for _ in range(shape[-1] if len(shape) else 1)
        ]
        for group in names
        if group in shapes
    }


def _as_gymnasium(space: Any) -> Space:
    if isinstance(space, Space):
        return space
    if isinstance(parts := getattr(space, "spaces", space), Mapping):
        return spaces.Dict([(key, _as_gymnasium(part)) for key, part in parts.items()])
    return _free(space.shape)


def _free(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, tuple(map(int, shape)), np.float32)
