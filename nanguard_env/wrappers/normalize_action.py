"""The wrapper that rescales actions."""

from typing import Any

import gymnasium as gym

from ..errors import warn
from ..recovery import messages
from ..spaces import (
    ActionMap,
    action_map,
    boxes,
    is_unbounded,
    unchanged,
    unchosen_huge_fields,
    unit_action_space,
)
from ..stack import true_action_space
from .base import GuardLayer, our_wrappers
from .clamp_action import ClampAction


class NormalizeAction(GuardLayer, gym.ActionWrapper):
    """Presents every Box action as float32 in [-1, 1]. Anything outside that is clipped.

    >>> import gymnasium as gym
    >>> env = NormalizeAction(gym.make("Pendulum-v1"))
    >>> env.action_space
    Box(-1.0, 1.0, (1,), float32)
    >>> env.action([-1.0])
    array([-2.], dtype=float32)
    """

    _to_env: ActionMap = staticmethod(unchanged)  # so that it stays on this layer

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env, {})
        declared = true_action_space(env)
        for name, _, box in boxes(declared, "action"):
            if is_unbounded(box):
                raise ValueError(
                    f"NormalizeAction needs finite bounds, and {name} has none. "
                    "Use NormalizeAction(ClampAction(env))."
                )
        chosen = our_wrappers(env).get(ClampAction, {}).get("action_bounds", "auto")
        if huge := unchosen_huge_fields(declared, chosen):
            warn(messages.HUGE_BOUNDS.format(fields=huge))
        self.action_space = unit_action_space(declared)
        self._to_env = action_map(declared, normalize=True)

    def step(self, action: Any, *args: object, **keywords: Any) -> Any:
        """Step the env with the mapped action. A CheckFinite above it does that in its place."""
        return self.env.step(self.action(action), *args, **keywords)
