"""Getting hold of an env: from what the user names, or from what an incident file names."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from ..compose import env_types, find_guard, is_batch, is_env
from ..errors import NanGuardError, NanGuardWarning
from ..incidents.recipe import Recipe, entry_point_of, is_importable, significant_wrappers
from ..spaces.frozen import freeze, is_whole
from .scripts import run_script
from .values import show

Factory = Callable[[], Any]
_ENV_FORMS = "an id, module:id, module:callable or script.py:callable"


class CannotRebuild(Exception):
    """The text says why an incident's env cannot be built."""


def factory_for(env: Any) -> Factory:
    """A source of unguarded envs, from an env, a factory, or a name in any of the forms."""
    if isinstance(env, str):
        make = _named(env)
    elif is_env(env):
        return _Copies(env)
    elif callable(env):
        make = env
    else:
        raise NanGuardError(f"Expected an env, a function that makes one, or {_ENV_FORMS}.")
    return _Maker(make)


def release(env: Any, factory: Factory) -> None:
    """Close an env that the factory made. The caller's own stays open."""
    if env is not getattr(factory, "original", None):
        with contextlib.suppress(Exception):
            env.close()


def rebuild(recipe: dict[str, Any]) -> Any:
    """Build the env of an incident. Only envs, wrappers and registered ids are ever called."""
    try:
        for module in recipe["modules"]:
            _import(module)
        env = _rebuild_base(recipe)
        for wrapper in recipe["wrappers"][len(significant_wrappers(env)) :]:
            kind = _env_class(wrapper["entry_point"])
            env = kind(env, **_whole(wrapper["kwargs"] or {}, kind.__name__))
    except CannotRebuild:
        raise
    except Exception as error:
        raise CannotRebuild(f"building its env failed with {error!r}") from error
    return _unguarded(env)


def is_guessed(recipe: dict[str, Any]) -> bool:
    """Whether `rebuild` has to use default arguments, because nobody kept the real ones."""
    return any(part["kwargs"] is None for part in (recipe, *recipe["wrappers"]))


def uses_defaults(factory: Factory) -> bool:
    """Whether it was given as a class or an id, which say nothing of arguments or wrappers."""
    return getattr(factory, "uses_defaults", False)


def lacks(env: Any, recipe: dict[str, Any], has_defaults: bool) -> list[str]:
    """What the recorded env had, and this one is known not to."""

    def names(wrappers: list[Any]) -> list[str]:
        return [wrapper["entry_point"].rpartition(":")[2] for wrapper in wrappers]

    own = Recipe(env)
    present = {*names(own.wrappers), "TimeLimit"}  # which the env never notices
    missing = [f"the wrapper {name}" for name in names(recipe["wrappers"]) if name not in present]
    if own.kwargs is not None or has_defaults:
        kwargs = own.kwargs or {}
        missing += [
            f"the argument {name}={show(value)}"
            for name, value in (recipe["kwargs"] or {}).items()
            if name != "render_mode"
            and (name not in kwargs or freeze(kwargs[name]) != freeze(value))
        ]
    if has_defaults and freeze(recipe["args"]) not in map(freeze, (own.args, [], [{}])):
        missing.append(f"the arguments {show(recipe['args'])}")
    return missing


def _rebuild_base(recipe: dict[str, Any]) -> Any:
    entry_point, kwargs = recipe["entry_point"], dict(recipe["kwargs"] or {})
    if is_importable(f"{entry_point.partition(':')[0]}:"):
        _import(entry_point.partition(":")[0])  # which may register the id
    if kwargs.get("render_mode") == "human":
        kwargs["render_mode"] = None
    specs = [s for s in gym.registry.values() if entry_point_of(s.entry_point) == entry_point]
    spec = next((s for s in specs if s.id == recipe["id"]), None)
    registered = spec.kwargs if spec else {}  # what the file could not hold, the registry may
    lost = {k for k, v in kwargs.items() if k in registered and not is_whole(freeze(v)[0])}
    kwargs = _whole({k: v for k, v in kwargs.items() if k not in lost})
    kwargs |= {k: copy.deepcopy(registered[k]) for k in lost}
    if spec is None and specs and is_importable(entry_point):
        spec = specs[0]
    if spec is None:
        return _env_class(entry_point)(*_whole(recipe["args"]), **kwargs)
    creator = spec.entry_point
    make: Any = creator if callable(creator) else load_env_creator(str(creator))
    env = make(**kwargs)
    env.unwrapped.spec = dataclasses.replace(spec, max_episode_steps=None, additional_wrappers=())
    return env


def _whole(arguments: Any, owner: str = "the env") -> Any:
    if not is_whole(freeze(arguments)[0]):
        raise CannotRebuild(f"{owner} was built with arguments that a file cannot hold")
    return arguments


def _import(module: str) -> Any:
    if not is_importable(f"{module}:"):
        raise CannotRebuild("its env is defined in a script, which replay does not run unasked")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CannotRebuild(f"its env needs {module}, which cannot be imported ({error})") from None


def _env_class(entry_point: str) -> type:
    module, _, name = entry_point.partition(":")
    imported = _import(module)
    if "<" in name:
        raise CannotRebuild(f"its env comes from {entry_point}, which cannot be imported")
    kind = functools.reduce(lambda holder, part: getattr(holder, part), name.split("."), imported)
    if not (isinstance(kind, type) and issubclass(kind, env_types())):
        raise CannotRebuild(
            f"replay refuses to call {entry_point}, which is neither a registered id "
            "nor an env or wrapper class"
        )
    return kind


def _unguarded(env: Any) -> Any:
    if is_batch(env):
        raise NanGuardError("This takes one env, not a vector env: pass what makes a sub-env.")
    guard = find_guard(env)
    return env if guard is None else guard._guarded_env()


def _guard_options(env: Any) -> dict[str, Any]:
    guard = find_guard(env)
    if guard is None:
        return {}
    return (guard._referee.composed_with or guard._referee.options).pick()


class _Maker:
    """Calls the user's function or class, and takes any guard off what it returns."""

    def __init__(self, make: Callable[..., Any]) -> None:
        self._make = make
        self.uses_defaults = isinstance(make, type) or getattr(make, "func", None) is _make_id
        self.guard_options: dict[str, Any] = {}

    def arguments(self) -> list[Any]:
        return [{}] if _wants_config(self._make) else []

    def __call__(self) -> Any:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NanGuardWarning)  # of a guard that we take off again
            env = self._make(*self.arguments())
            if callable(env) and not is_env(env):  # SB3's idiom: make_env returns a thunk
                env = env()
        if not is_env(env):
            name = getattr(self._make, "__name__", self._make)
            raise NanGuardError(f"{name} returned {env!r:.80}, not an env.")
        self.guard_options = _guard_options(env)
        return _unguarded(env)


def _make_id(name: str) -> Any:
    return gym.make(name)


def _wants_config(make: Callable[..., Any]) -> bool:
    """RLlib's idiom: one required argument, which may be empty."""
    parameters = inspect.signature(make).parameters.values()
    return [p.name for p in parameters if p.default is p.empty] in (["config"], ["env_config"])


class _Copies:
    """Gives the caller's env, and after that copies of it as it was at the start."""

    def __init__(self, env: Any) -> None:
        self.original, self._used = _unguarded(env), False
        self.guard_options = _guard_options(env)
        try:
            self.pristine = copy.deepcopy(self.original)
        except Exception:  # it holds a lock, a socket or the like
            self.pristine = None

    def __call__(self) -> Any:
        used, self._used = self._used, True
        return copy.deepcopy(self.pristine) if used and self.pristine is not None else self.original


def _named(target: str) -> Callable[..., Any]:
    place, _, name = target.rpartition(":")
    if target.endswith(".py"):
        raise NanGuardError(f"Name what makes the env, too: {target}:make_env.")
    script = Path(f"{place.removesuffix('.py')}.py")
    is_script = place.endswith(".py") or script.is_file()
    try:
        if place:
            module = run_script(script) if is_script else importlib.import_module(place)
            if callable(getattr(module, name, None)):
                return getattr(module, name)
        gym.spec(name)
    except (ImportError, gym.error.Error) as error:
        missing = place and not isinstance(error, ImportError)
        why = f"{place} neither defines nor registers {name!r}" if missing else str(error)
        why += " (a script runs only until it starts to train)" if missing and is_script else ""
        raise NanGuardError(
            f"Cannot find the env {target!r}: {why.rstrip('.')}. An env is {_ENV_FORMS}."
        ) from None
    return functools.partial(_make_id, name)
