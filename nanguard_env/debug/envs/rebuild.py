"""Building an env from the recipe in an incident file."""

import copy
import dataclasses
import functools
import importlib
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from ...incidents import Recipe, entry_point_of, is_importable, significant_wrappers
from ...stack import env_types
from ...values import is_whole, pack
from ..values import show


class CannotRebuild(Exception):
    """The text says why an incident's env cannot be built."""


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
    return env


def lacks(env: object, recipe: dict[str, Any], has_defaults: bool) -> str:
    """Says what the recorded env had and this one is known not to, if there is any such thing."""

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
            if name != "render_mode" and (name not in kwargs or pack(kwargs[name]) != pack(value))
        ]
    if has_defaults and pack(recipe["args"]) not in map(pack, (own.args, [], [{}])):
        missing.append(f"the arguments {show(recipe['args'])}")
    return f"this env lacks {', '.join(missing)} of the recorded one" if missing else ""


def _rebuild_base(recipe: dict[str, Any]) -> Any:
    entry_point, kwargs = recipe["entry_point"], dict(recipe["kwargs"] or {})
    if is_importable(f"{entry_point.partition(':')[0]}:"):
        _import(entry_point.partition(":")[0])  # which may register the id
    if kwargs.get("render_mode") == "human":
        kwargs["render_mode"] = None
    specs = [s for s in gym.registry.values() if entry_point_of(s.entry_point) == entry_point]
    spec = next((s for s in specs if s.id == recipe["id"]), None)
    registered = spec.kwargs if spec else {}  # what the file could not hold, the registry may
    lost = {k for k, v in kwargs.items() if k in registered and not is_whole(pack(v)[0])}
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


def _whole(arguments: object, owner: str = "the env") -> Any:
    if not is_whole(pack(arguments)[0]):
        raise CannotRebuild(f"{owner} was built with arguments that a file cannot hold")
    return arguments


def _import(module: str) -> ModuleType:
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
