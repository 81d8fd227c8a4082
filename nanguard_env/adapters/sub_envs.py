"""Calling a method of every sub-env, where they all have it."""

import functools
from collections.abc import Callable
from typing import Any

import gymnasium as gym


def sub_env_method(batch: Any, name: str) -> Callable[[], Any] | None:
    # Ask first: a call of a missing method kills a worker process.
    if not isinstance(batch, gym.vector.VectorEnv):
        return functools.partial(batch.env_method, name) if batch.has_attr(name) else None
    base: Any = batch.unwrapped
    if hasattr(base, name):  # natively batched
        return getattr(base, name)
    if hasattr(base, "call") and all(base.call("has_wrapper_attr", name)):
        return functools.partial(base.call, name)
    return None
