"""Sources of fresh envs: an incident's recipe, or what the user gives or names."""

import contextlib
import copy
import functools
import importlib
import inspect
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ...core.guard import find_guard
from ...errors import NanGuardError
from ...stack import is_batch, is_env
from .scripts import run_script

ENV_FORMS = "an id, module:id, module:callable or script.py:callable"


class EnvSource:
    """Makes unguarded envs. With a `seed`, each starts from the same global generator states."""

    is_fresh_each_time = True

    def __init__(self, make: Callable[..., object], seed: int | None = None) -> None:
        self._make, self._seed = make, seed
        # A class or an id says nothing of arguments or wrappers.
        self.uses_defaults = isinstance(make, type) or getattr(make, "func", None) is gym.make
        self.guard_options: dict[str, Any] = {}  # of the guard that was taken off, if any
        parameters = inspect.signature(make).parameters.values()
        required = [one.name for one in parameters if one.default is one.empty]
        # RLlib's idiom is one required argument, which may be empty.
        self.arguments: list[object] = [{}] if required in (["config"], ["env_config"]) else []

    def make(self) -> Any:
        if self._seed is not None:
            np.random.seed(self._seed % 2**32)
            random.seed(self._seed)
        env = self._make(*copy.deepcopy(self.arguments))
        if callable(env) and not is_env(env):  # SB3's idiom: make_env returns a thunk
            env = env()
        if not is_env(env):
            name = getattr(self._make, "__name__", self._make)
            raise NanGuardError(f"{name} returned {env!r:.80}, not an env.")
        return self._unguarded(env)

    def release(self, env: gym.Env) -> None:
        """Close an env that this made."""
        with contextlib.suppress(Exception):
            env.close()

    def _unguarded(self, env: object) -> object:
        if is_batch(env):
            raise NanGuardError("This takes one env, not a vector env: pass what makes a sub-env.")
        if (guard := find_guard(env)) is None:
            return env
        self.guard_options = (guard.composed_with or guard.options).pick()
        return guard.env


class _FromInstance(EnvSource):
    """Gives the caller's env, which stays open, and then copies of it as it was at the start."""

    def __init__(self, env: object, seed: int | None) -> None:
        super().__init__(self._next, seed)
        self._original, self._is_used = self._unguarded(env), False
        try:
            self._unused = copy.deepcopy(self._original)
        except Exception:  # it holds a lock, a socket or the like
            self.is_fresh_each_time = False

    def release(self, env: gym.Env) -> None:
        if env is not self._original:
            super().release(env)

    def _next(self) -> object:
        copies, self._is_used = self._is_used and self.is_fresh_each_time, True
        return copy.deepcopy(self._unused) if copies else self._original


def source_for(env: object, seed: int | None = None) -> EnvSource:
    """The source for an env, a factory, or a name in any of the forms."""
    if isinstance(env, str):
        return _named(env, seed)
    if is_env(env):
        return _FromInstance(env, seed)
    if callable(env):
        return EnvSource(env, seed)
    raise NanGuardError(f"Expected an env, a function that makes one, or {ENV_FORMS}.")


def _named(target: str, seed: int | None) -> EnvSource:
    place, _, name = target.rpartition(":")
    if target.endswith(".py"):
        raise NanGuardError(f"Name what makes the env, too: {target}:make_env.")
    script = Path(f"{place.removesuffix('.py')}.py")
    is_script = place.endswith(".py") or script.is_file()
    try:
        if place:
            module = run_script(script) if is_script else importlib.import_module(place)
            if callable(getattr(module, name, None)):
                return EnvSource(getattr(module, name), seed)
        gym.spec(name)
    except (ImportError, gym.error.Error) as error:
        missing = place and not isinstance(error, ImportError)
        why = f"{place} neither defines nor registers {name!r}" if missing else str(error)
        why += " (a script runs only until it starts to train)" if missing and is_script else ""
        raise NanGuardError(
            f"Cannot find the env {target!r}: {why.rstrip('.')}. An env is {ENV_FORMS}."
        ) from None
    return EnvSource(functools.partial(gym.make, name), seed)
