"""Explaining the error that ends an SB3 run. No callback runs then, so this wraps two methods."""

import contextlib
import functools
import re
import weakref
from collections.abc import Callable
from typing import Any

from ...origin.outer_wrappers import first_non_finite
from ...origin.torch.tracer import Source, Tracer
from .data import data_of, thinned

_OF_THE_POLICY = re.compile(
    "Expected parameter|std >= 0|probability tensor|^The policy sent (NaN|-?inf)"
)
_MAX_ROWS = 100_000


# Not on the model, since SB3 pickles all that a model holds.
_listeners: weakref.WeakKeyDictionary[Any, weakref.WeakMethod] = weakref.WeakKeyDictionary()


def listen(model: Any, method: Callable[[BaseException], None]) -> None:
    """Tell the method of an error, until `stop_listening`. Other models notice nothing."""
    _listeners[model] = weakref.WeakMethod(method)
    for name in ("collect_rollouts", "train"):
        if owner := next((kind for kind in type(model).__mro__ if name in vars(kind)), None):
            _wrap(owner, name)


def stop_listening(model: Any) -> None:
    """The methods stay wrapped."""
    _listeners.pop(model, None)


def is_of_the_policy(error: BaseException) -> bool:
    """Whether it is one that a bad output of the policy leads to."""
    return isinstance(error, ValueError | RuntimeError) and bool(_OF_THE_POLICY.search(str(error)))


def trace_policy(model: Any) -> Source | None:
    """Run the policy again on what it has seen, and find what makes its output NaN."""
    seen = [model._last_obs]  # noqa: SLF001
    if data := data_of(model):
        seen.append(thinned(data["observation"], _MAX_ROWS))
    for observations in seen:
        is_bad, tracer = True, Tracer()
        with contextlib.suppress(ValueError, RuntimeError), tracer:
            actions, _ = model.policy.predict(observations, deterministic=True)
            is_bad = first_non_finite(actions, "action") is not None
        if is_bad and tracer.latest:
            return tracer.latest
    return None


def _wrap(owner: type, name: str) -> None:
    original: Callable[..., Any] = vars(owner)[name]
    if getattr(original, "tells_nanguard", False):
        return

    @functools.wraps(original)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(model, *args, **kwargs)
        except BaseException as error:
            if (held := _listeners.pop(model, None)) and (listener := held()):
                listener(error)
            raise

    vars(method)["tells_nanguard"] = True
    setattr(owner, name, method)
