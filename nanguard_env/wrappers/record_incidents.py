"""The wrapper that turns recording on."""

import dataclasses

import gymnasium as gym

from ..core.guard import wrapping_guard
from ..options import RECORD_OPTIONS, Directory, Options
from .base import GuardLayer, our_wrappers
from .clamp_action import ClampAction


class RecordIncidents(GuardLayer):
    """Writes an incident file when the CheckFinite beneath it finds a fault.

    >>> import gymnasium as gym
    >>> from nanguard_env import CheckFinite
    >>> env = RecordIncidents(CheckFinite(gym.make("CartPole-v1")), record_dir="incidents")
    """

    def __init__(
        self,
        env: gym.Env,
        *,
        record_dir: Directory | None = "nanguard_incidents",
        max_incidents: int = 5,
        max_disk_mb: float = 256,
        max_history_mb: float = 16,
    ) -> None:
        given = locals()
        own = Options(**{name: given[name] for name in RECORD_OPTIONS}).pick(*RECORD_OPTIONS)
        super().__init__(env, own)
        guard = wrapping_guard(env)
        if guard is None or guard.action_layers is None:
            raise ValueError(
                "RecordIncidents needs a CheckFinite beneath it: RecordIncidents(CheckFinite(env))."
            )
        self._pass_steps_to(env, RecordIncidents)
        # The guard records: it has a copy of each value already, and it sees the resets that are
        # tried again, which never come up to this layer.
        normalizes = "NormalizeAction" in guard.action_layers
        known = {**own, **our_wrappers(env).get(ClampAction, {}), "normalize_actions": normalizes}
        guard.record_to(dataclasses.replace(guard.options, **known))
