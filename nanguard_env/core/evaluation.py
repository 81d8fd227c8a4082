"""SB3's `evaluate_policy` scores any model on any env. A guard that it resets has a look first."""

import functools
import sys
from typing import Any

import numpy as np
from gymnasium import Space

from ..errors import NanGuardError
from ..libraries.sb3 import evaluation_under_way, is_asked_to_reset
from ..recovery import messages
from ..spaces import boxes
from ..stack import is_a, layers


def other_actions(model: object, env: Any) -> str | None:
    """Why the model's score on this VecEnv would be wrong, if it sends other actions."""
    sent, taken = getattr(model, "action_space", None), env.action_space
    for layer in layers(env):  # one that was loaded shows the space that it was saved with
        is_normalizer = is_a(layer, "stable_baselines3.common.vec_env", "VecNormalize")
        if is_normalizer and layer.action_space is taken:
            taken = layer.venv.action_space
    if not isinstance(sent, Space) or _bounds(sent) == _bounds(taken):
        return None
    return messages.OTHER_ACTIONS.format(model=sent, env=taken)


def review_evaluation(info: Any) -> Any:
    """Call this at a reset, and hand on the info that it returns."""
    if "stable_baselines3" not in sys.modules:
        return info
    if evaluation := evaluation_under_way():
        _review(*evaluation)
    elif type(info) is dict and is_asked_to_reset():
        return _ReviewedOnArrival(info)
    return info


class _ReviewedOnArrival(dict):
    """A worker cannot see its parent's evaluation. This arrives there as a plain dict."""

    def __reduce__(self) -> tuple[object, ...]:
        return review_evaluation, (dict(self),)


def _review(model: object, env: object) -> None:
    if reason := other_actions(model, env):
        # To raise within the reset would leave the answers of other workers unread.
        vars(env)["step"] = functools.partial(_refuse_once, env, reason)


def _refuse_once(env: object, reason: str, actions: object) -> None:
    del vars(env)["step"]
    raise NanGuardError(reason)


def _bounds(space: Space) -> list[list[float]]:
    """In float32, as a dtype alone does not change what an action means."""
    with np.errstate(over="ignore"):
        return [np.array([box.low, box.high], np.float32).tolist() for *_, box in boxes(space, "")]
