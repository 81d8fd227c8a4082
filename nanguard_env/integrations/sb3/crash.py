"""Explaining the error that ends an SB3 run. No callback runs then, so this wraps two methods."""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

from ...libraries.sb3 import last_observations
from ...origin.outer_wrappers import first_non_finite
from ...origin.schedule import Allowance
from ...origin.source import Source
from ...origin.torch.tracer import Tracer
from ...patches import wrap_for
from .data import data_of, thinned

_OF_THE_POLICY = re.compile(
    "Expected parameter|std >= 0|probability tensor|^The policy sent (NaN|-?inf)"
)
_MAX_ROWS = 100_000


# Not on the model, since SB3 pickles all that a model holds.
_listeners: weakref.WeakKeyDictionary[Any, weakref.WeakMethod] = weakref.WeakKeyDictionary()
_patches: weakref.WeakKeyDictionary[Any, list[weakref.finalize]] = weakref.WeakKeyDictionary()


def listen(model: Any, method: Callable[[BaseException], None]) -> None:
    """Tell the method of an error, until `stop_listening`. Other models notice nothing."""
    _listeners[model] = weakref.WeakMethod(method)
    for name in ("collect_rollouts", "train"):
        if owner := next((kind for kind in type(model).__mro__ if name in vars(kind)), None):
            _patches.setdefault(model, []).append(wrap_for(model, owner, name, _telling))


def stop_listening(model: Any) -> None:
    """An error also ends the listening."""
    _listeners.pop(model, None)
    for let_go in _patches.pop(model, ()):
        let_go()


def is_of_the_policy(error: BaseException) -> bool:
    """Whether it is one that a bad output of the policy leads to."""
    return isinstance(error, ValueError | RuntimeError) and bool(_OF_THE_POLICY.search(str(error)))


def trace_policy(model: Any) -> Source | None:
    """Run the policy again on what it has seen, and find what makes its output NaN."""
    seen = [last_observations(model)]
    if data := data_of(model):
        seen.append(thinned(data["observation"], _MAX_ROWS))
    for observations in seen:
        is_bad, tracer = True, Tracer(Allowance())
        with contextlib.suppress(ValueError, RuntimeError), tracer:
            actions, _ = model.policy.predict(observations, deterministic=True)
            is_bad = first_non_finite(actions, "action") is not None
        if is_bad and tracer.latest:
            return tracer.latest
    return None


def _telling(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(model, *args, **kwargs)
        except BaseException as error:
            listener = _listeners[model]() if model in _listeners else None
            stop_listening(model)
            if listener is not None:
                listener(error)
            raise

    return method
