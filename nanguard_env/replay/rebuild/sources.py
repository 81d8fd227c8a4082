"""Sources of fresh envs: an incident's recipe, or what the user gives or names."""

import ast
import contextlib
import copy
import functools
import importlib
import itertools
import random
import types
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ...capture.definitions import definitions_of
from ...capture.places import source_file
from ...compose import as_gymnasium
from ...core.guard import wrapping_guard
from ...errors import ENV_FORMS, NanGuardError
from ...known_wrappers import RECORDERS
from ...origin.outer_wrappers import OuterWrappers
from ...stack import innermost, is_batch, is_env, layers
from ...user_code import file_of
from ..shield import take_over
from .arguments import fitted
from .closing import collect_released, note_released
from .recipes import is_recorded_class, look_in_folders, rebuild, recorded_arguments
from .scripts import Data, Script, script_at


class EnvSource:
    """Makes unguarded envs. With a `seed`, each starts from the same global generator states."""

    is_fresh_each_time = True
    is_one_object = False  # the caller's own env, which may have run before
    is_used = False  # it is known to have run
    uses_recorded_arguments = False
    is_recorded_factory = False  # it is what made the recorded env, and nobody has edited it
    takes_batches = False

    def __init__(
        self, make: Callable[..., object], seed: int | None = None, keywords: Data | None = None
    ) -> None:
        self._make, self._seed, self.keywords = make, seed, keywords or {}
        # A class or an id says nothing of arguments or wrappers.
        self.uses_defaults = isinstance(make, type) or getattr(make, "func", None) is gym.make
        self.guard_options: Data = {}  # of the guard that was taken off, if any
        self.given: Data = {}  # the arguments that the user chose
        self._latest: weakref.ref[Any] | None = None
        self._has_suspects = False

    def make(self) -> Any:
        env = as_gymnasium(self._unguarded(self._make_whole()))
        if is_batch(env) and not self.takes_batches:
            raise NanGuardError("This takes one env, not a vector env: pass what makes a sub-env.")
        if self._latest is None:
            take_over(*map(type, layers(env)))
        if self._latest and innermost(env) is self._latest():  # as from `lambda: env`
            self.is_one_object, self.is_fresh_each_time = True, False
        self._latest = weakref.ref(innermost(env))
        return env if self.is_one_object else _without_recorders(env)

    def make_with_guard(self) -> Any:
        """A new env with the user's guard, if wrappers above that could make a NaN; else None."""
        if not (self._has_suspects and self.is_fresh_each_time):
            return None
        return _without_recorders(self._make_whole())

    def _make_whole(self) -> Any:
        collect_released()
        if self._latest is None:
            take_over(self._make, self.keywords)
        if self._seed is not None:
            np.random.seed(self._seed % 2**32)
            random.seed(self._seed)
        try:
            env = self._make(**copy.deepcopy(self.keywords))
        except KeyError as error:
            if not (empty := [k for k, v in self.keywords.items() if type(v) is dict and not v]):
                raise
            raise NanGuardError(
                f"The env was given an empty {empty[0]}, and needs {error} in it. "
                f'Give --arg "{empty[0]}={{{error}: VALUE}}".'
            ) from None
        if callable(env) and not is_env(env):  # SB3's idiom: make_env returns a thunk
            env = env()
        if not is_env(env):
            name = getattr(self._make, "__name__", self._make)
            raise NanGuardError(f"{name} returned {env!r:.80}, not an env.")
        return env

    def release(self, env: gym.Env) -> None:
        """Close an env that this made."""
        with contextlib.suppress(Exception):
            env.close()
        note_released(env)

    @contextlib.contextmanager
    def looked_at(self) -> Iterator[Any]:
        """An env that will not be played."""
        env = self.make()
        try:
            yield env
        finally:
            self.release(env)

    def _unguarded(self, env: object) -> object:
        if (guard := wrapping_guard(env)) is None:
            return env
        self.guard_options = (guard.composed_with or guard.options).pick()
        self.is_used |= guard.stats()["steps"] > 0
        self._has_suspects = bool(OuterWrappers(env).suspects)
        return guard.env


class _FromInstance(EnvSource):
    """Gives the caller's env, which stays open, and then copies of it as it was at the start."""

    is_one_object = True

    def __init__(self, env: object, seed: int | None) -> None:
        super().__init__(self._next, seed)
        take_over(env)
        self._original, self._was_given = self._unguarded(env), False
        if is_batch(env):  # too large to copy
            self.is_fresh_each_time = False
            return
        try:
            self._unused = copy.deepcopy(self._original)
            self._unused_whole = copy.deepcopy(env) if self._has_suspects else None
        except Exception:  # it holds a lock, a socket or the like
            self.is_fresh_each_time = False

    def make_with_guard(self) -> Any:
        return self._unused_whole if self.is_fresh_each_time else None

    def release(self, env: gym.Env) -> None:
        if innermost(env) is not innermost(self._original):
            super().release(env)

    @contextlib.contextmanager
    def looked_at(self) -> Iterator[Any]:
        yield as_gymnasium(self._original)

    def _next(self) -> object:
        copies, self._was_given = self._was_given and self.is_fresh_each_time, True
        return copy.deepcopy(self._unused) if copies else self._original


def source_for(
    env: object, seed: int | None = None, given: Data | None = None, recipe: Data | None = None
) -> EnvSource:
    """The source for an env, a factory, or a name in any of the forms; or for None, the recipe's.

    The recipe's own class or function gets the recorded arguments, but for those that are `given`.
    """
    given, recipe = given or {}, recipe or {}
    look_in_folders(recipe)
    found = _named(env, recipe) if isinstance(env, str) else env
    if recipe and (env is None or is_recorded_class(found, recipe)):
        source = EnvSource(functools.partial(rebuild, recipe, given, found), seed)  # type: ignore[arg-type]
        source.uses_recorded_arguments = True
    elif isinstance(found, str):
        source = EnvSource(functools.partial(gym.make, found), seed, given)
    elif is_env(found):
        source = _FromInstance(found, seed)
    elif callable(found):
        source = EnvSource(found, seed, fitted(found, _recorded_for(found, recipe), given))
    else:
        raise NanGuardError(f"Expected an env, a function that makes one, or {ENV_FORMS}.")
    source.given = given
    source.is_recorded_factory = not given and _is_recorded_factory(env, recipe)
    return source


def _is_recorded_factory(env: object, recipe: Data) -> bool:
    factory = recipe.get("factory") or {}
    if isinstance(env, types.FunctionType):
        file, name = file_of(env), env.__qualname__
    else:
        place, _, name = env.rpartition(":") if isinstance(env, str) else ("", "", "")
        file = source_file(place)
    if "definitions" not in factory or name != str(factory["target"]).rpartition(":")[2]:
        return False
    now = definitions_of(file, name)
    return bool(now.as_array().size) and not now.edited_since(factory["definitions"])


def _recorded_for(make: object, recipe: Data) -> Data:
    factory = recipe.get("factory") or {}
    name = str(factory.get("target")).rpartition(":")[2]
    is_recorded = factory and name == getattr(make, "__name__", None)
    return recorded_arguments(factory, recipe) if is_recorded else {}


def _named(target: str, recipe: Data) -> object:
    """The class or function that it names, or else the id, once that is registered."""
    place, _, name = target.rpartition(":")
    if target.endswith(".py"):
        place, name = target, _only_env(target)
    path = Path(place if place.endswith(".py") else f"{place.replace('.', '/')}.py")
    try:
        if place.endswith(".py") or (place and path.is_file()):
            script = script_at(path, recipe.get("argv", ()), recipe.get("globals", {}))
            if is_env(found := script.get(name)):
                return _Variable(script, name)
            if callable(found):
                return found
            script.register()
        elif place and callable(found := getattr(importlib.import_module(place), name, None)):
            return found
        gym.spec(name)
    except (ImportError, gym.error.Error) as error:
        missing = place and not isinstance(error, ImportError)
        why = f"{place} neither defines nor registers {name!r}" if missing else str(error)
        raise NanGuardError(
            f"Cannot find the env {target!r}: {why.rstrip('.')}. An env is {ENV_FORMS}."
        ) from None
    return name


def _only_env(file: str) -> str:
    """The name of the file's one class of env that no other there extends."""
    script = script_at(Path(file))
    body = ast.parse(Path(file).read_bytes()).body
    classes = [node for node in body if isinstance(node, ast.ClassDef)]
    bases = {ast.unparse(base) for node in classes for base in node.bases}
    envs = [
        one.name for one in classes if one.name not in bases and _is_env_class(script.get(one.name))
    ]
    if len(envs) == 1:
        return envs[0]
    choices = (
        " or ".join(f"{file}:{name}" for name in envs) or f"{file}:NAME, for a function or an id"
    )
    raise NanGuardError(f"{file} has {len(envs)} classes of env. Name what makes it: {choices}.")


def _is_env_class(kind: Any) -> bool:
    """A wrapper needs an env, and so makes none."""
    has_methods = hasattr(kind, "step") and (
        hasattr(kind, "reset") or hasattr(kind, "get_observations")
    )
    return has_methods and not any("Wrapper" in base.__name__ for base in kind.__mro__)


class _Variable:
    """Gives the env in a script's variable, and from then on has the script make it anew."""

    def __init__(self, script: Script, name: str) -> None:
        self._script, self.__name__, self._is_taken = script, name, False

    def __call__(self) -> object:
        get = self._script.remade if self._is_taken else self._script.get
        self._is_taken = True
        return get(self.__name__)


def _without_recorders(env: object) -> object:
    """A new RecordVideo would count from 0 again, and have ffmpeg write over the run's videos."""
    stack = list(layers(env))
    for outer, inner in reversed(list(itertools.pairwise(stack))):
        if type(inner).__name__ in RECORDERS:
            outer.env = inner.env
    return stack[0].env if type(env).__name__ in RECORDERS else env
