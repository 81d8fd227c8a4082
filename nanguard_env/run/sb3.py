"""Each SB3 model learns with a NanGuardCallback, unless the script has given it one."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, ConvertCallback

from ..integrations.sb3 import NanGuardCallback
from ..integrations.sb3.scores import callbacks_in
from . import reasons
from .hooks import settings

_LATER_HOOKS = "_on_step", "_on_rollout_start", "_on_rollout_end", "_on_training_end"


class _Guard(NanGuardCallback):
    _refuses_scoring = False  # no action is rescaled, so each score is what it would have been

    def _on_training_start(self) -> None:
        """A model of somebody's own may lack what the guard reads."""
        with reasons.or_unguarded(f"{type(self.model).__name__}, but for its optimizers"):
            return super()._on_training_start()
        self._guard.remove()
        vars(self).update(dict.fromkeys(_LATER_HOOKS, lambda: True))


def add_callback(
    original: Callable[..., Any], model: object, callback: Any, *args: object, **keywords: object
) -> Any:
    """In place of the method that makes one callback of whatever `learn` was given."""
    if callback is None:  # a list would slow each step
        return original(model, _Guard(**settings["learner"]), *args, **keywords)
    if not isinstance(callback, list):
        callback = [callback if isinstance(callback, BaseCallback) else ConvertCallback(callback)]
    if not any(isinstance(one, NanGuardCallback) for top in callback for one in callbacks_in(top)):
        callback = [_Guard(**settings["learner"]), *callback]
    return original(model, callback, *args, **keywords)
