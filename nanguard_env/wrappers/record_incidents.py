import dataclasses
import os
from typing import Any

import gymnasium as gym

from ..faults.options import Options
from ..incidents.journal import Journal
from ..incidents.recipe import Recipe
from ..incidents.recorder import Recorder
from .base import GuardLayer
from .check_finite import find_check

RECORD_OPTIONS = ("record_dir", "max_incidents", "max_disk_mb", "max_history_mb")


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
        record_dir: str | os.PathLike[str] | None = "nanguard_incidents",
        max_incidents: int = 5,
        max_disk_mb: float = 256,
        max_history_mb: float = 16,
    ) -> None:
        given = locals()
        own = Options(**{name: given[name] for name in RECORD_OPTIONS}).pick(*RECORD_OPTIONS)
        super().__init__(env, own)
        check = find_check(env)
        if check is None:
            raise ValueError(
                "RecordIncidents needs a CheckFinite beneath it: RecordIncidents(CheckFinite(env))."
            )
        self._pass_steps_through(RecordIncidents)
        if record_dir is None:
            return
        # The check keeps the journal: it has frozen each value already, and it sees the resets
        # that are tried again, which never come up to this layer.
        action_layers = check._action_layers()
        names = [type(layer).__name__ for layer in action_layers]
        known: dict[str, Any] = {**own, "normalize_actions": "NormalizeAction" in names}
        for layer in action_layers:
            known.update(layer._saved_kwargs)
        options = dataclasses.replace(check._referee.options, **known)
        check._journal = Journal(check._guarded_env(), options.max_history_mb)
        recipe = Recipe(check._guarded_env())
        check._referee.recorder = Recorder(options, recipe, check._journal, names)
