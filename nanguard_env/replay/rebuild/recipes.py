"""Building an env from the recipe in an incident file."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from ...capture import Recipe, entry_point_of, is_importable, raised_at, significant_wrappers
from ...capture.arguments import is_stored
from ...compose import as_gymnasium
from ...errors import NanGuardError
from ...incidents import is_withheld
from ...incidents.tags import MEMBER, OBJECT, TABLE
from ...origin.python.numbers import show
from ...stack import env_types
from ...values import is_whole, pack
from ..shield import stop_if_denied
from .arguments import MissingArguments, fitted, revived
from .scripts import Data, Script, look_in, script_at

UNTRUSTED = (
    "That is outside the current folder and sys.path, and the incident was not recorded here. "
    "If you trust it, pass --allow-outside (in Python, allow_outside=True)"
)


class CannotRebuild(Exception):
    """The text says why an incident's env cannot be built."""


def rebuild(recipe: Data, given: Data, kind: type | None = None) -> Any:
    """Build the env of an incident. Only envs, wrappers and registered ids are ever called.

    `given` replaces arguments. `kind` replaces the class, and gets the wrappers that can be built.
    """
    env = rebuild_bare(recipe, kind, given)
    for part in recipe["wrappers"][len(significant_wrappers(env)) :]:
        with contextlib.suppress(*[CannotRebuild] * bool(kind)), _explained():
            wrapper = _env_class(part, recipe)
            _whole(part["kwargs"], wrapper.__name__)
            env = as_gymnasium(env) if issubclass(wrapper, gym.Env) else env
            env = wrapper(env, **fitted(wrapper, recorded_arguments(part, recipe), {}, taken=1))
    return env


def rebuild_bare(recipe: Data, kind: type | None, given: Data | None = None) -> Any:
    """The same, without wrappers."""
    with _explained():
        kwargs, given = recorded_arguments(recipe, recipe), given or {}
        if kwargs.get("render_mode") == "human":
            kwargs["render_mode"] = None
        spec = None if kind else _spec(recipe)
        registered = spec.kwargs if spec else {}  # what the file could not hold, the registry may
        held = {
            name: value for name, value in (recipe["kwargs"] or {}).items() if name not in given
        }
        lost = {k for k, v in held.items() if k in registered and not is_stored(v)}
        if not kind:
            _whole({name: value for name, value in held.items() if name not in lost})
        if spec is None:
            kind, args = kind or _env_class(recipe, recipe), _whole(recipe["args"])
            args = revived(args, functools.partial(_class_at, recipe=recipe))
            return kind(*args, **fitted(kind, kwargs, given, len(args)))
        creator = spec.entry_point
        make: Any = creator if callable(creator) else load_env_creator(str(creator))
        env = make(**kwargs | {name: copy.deepcopy(registered[name]) for name in lost} | given)
        plain: Data = {"max_episode_steps": None, "additional_wrappers": ()}
        env.unwrapped.spec = dataclasses.replace(spec, **plain)
        return env


def look_in_folders(recipe: Data) -> None:
    """Let imports find the user's modules where the recorded run did."""
    for folder in map(os.path.abspath, recipe.get("folders", ())):
        if os.path.isdir(folder) and _may_run(folder, recipe):
            look_in(folder)


def refused_folders(recipe: Data) -> list[str]:
    """Those that `look_in_folders` leaves out, though they are there."""
    return [f for f in recipe.get("folders", ()) if os.path.isdir(f) and not _may_run(f, recipe)]


def _may_run(path: str, recipe: Data) -> bool:
    """A stranger's file does not choose where code comes from."""
    places = (Path(place).resolve() for place in (os.getcwd(), *sys.path))
    return recipe["is_trusted"] or any(map(Path(path).resolve().is_relative_to, places))


def has_exact_arguments(recipe: Data) -> bool:
    """Whether the file has every argument of the env and its wrappers."""
    kept = [part["kwargs"] for part in (recipe, *recipe["wrappers"])]
    return None not in kept and is_stored(kept)


def lacks_text(recipe: Data, given: Data) -> bool:
    """Whether an argument that is not `given` was left on the machine that recorded it."""
    own = {**recipe.get("guessed", {}), **(recipe["kwargs"] or {})}
    wrappers = [[part["kwargs"], part.get("guessed")] for part in recipe["wrappers"]]
    return is_withheld([[v for k, v in own.items() if k not in given], recipe["args"], wrappers])


def class_name(part: Data) -> str:
    """That of a recipe's env, or of one of its wrappers."""
    return str(part.get("class") or part["entry_point"].replace(":", ".").rpartition(".")[2])


def is_recorded_class(kind: object, recipe: Data) -> bool:
    """Whether it is the class of the recipe's env, or a subclass, going by names."""
    return isinstance(kind, type) and class_name(recipe) in (k.__name__ for k in kind.__mro__)


def wrapper_names(env: object) -> list[str]:
    """Those of the wrappers that can change what it does."""
    return [type(wrapper).__name__ for wrapper in significant_wrappers(env)]


def lacking_wrappers(env: object, recipe: Data) -> list[str]:
    """The wrappers that the recorded env had, and this one does not."""
    present = {*wrapper_names(env), "TimeLimit"}  # which the env never notices
    names = map(class_name, recipe["wrappers"])
    return [f"the wrapper {name}" for name in names if name not in present]


def lacking_arguments(env: object, recipe: Data, has_defaults: bool) -> list[str]:
    """The arguments that the recorded env had, and this one is known not to have been given."""
    own, missing = Recipe(env), []
    if own.base["kwargs"] is not None or has_defaults:
        kwargs = own.base["kwargs"] or {}
        missing += [
            f"the argument {name}{_as_text(value, '=')}"
            for name, value in (recipe["kwargs"] or {}).items()
            if name != "render_mode"
            # A class or an id has its defaults, but a function gives what its author means.
            if name not in kwargs or (has_defaults and pack(kwargs[name]) != pack(value))
        ]
    if has_defaults and pack(recipe["args"]) not in map(pack, (own.args, [], [{}])):
        missing.append(f"the arguments{_as_text(recipe['args'], ' ')}")
    return missing


def _as_text(value: object, lead: str) -> str:
    """Nothing for a table, an object or a value that the file lacks."""
    is_tagged = any(tag in repr(value) for tag in (MEMBER, OBJECT, TABLE))
    return "" if is_tagged or not is_stored(value) else f"{lead}{show(value)}"


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except MissingArguments as error:
        raise CannotRebuild(f"the file lacks an argument. {error}") from None
    except (CannotRebuild, NanGuardError):
        raise
    except Exception as error:
        stop_if_denied(error)
        place = raised_at(error)
        line = f", at `{place[2]}` in {place[0]}" if place else ""
        why = f"{type(error).__name__}: {error}{line}"
        raise CannotRebuild(f"building its env failed with {why}") from error


def _spec(recipe: Data) -> EnvSpec | None:
    """The registered id that makes it, if there is one."""
    entry_point = recipe["entry_point"]
    for module in recipe["modules"]:
        _import(module)
    if recipe.get("script") and recipe["id"]:
        _script(recipe["script"], recipe).register()
        return gym.registry.get(recipe["id"])
    if is_importable(f"{entry_point.partition(':')[0]}:"):
        _import(entry_point.partition(":")[0])  # which may register the id
    specs = [s for s in gym.registry.values() if entry_point_of(s.entry_point) == entry_point]
    alike = specs if is_importable(entry_point) and recipe["id"] else []
    return next((s for s in specs if s.id == recipe["id"]), next(iter(alike), None))


def recorded_arguments(part: Data, recipe: Data) -> Data:
    """Those of a layer or a factory. One that was too large for the file comes from the script."""
    links = part.get("links", {}).items()
    linked = {name: _script(file, recipe).get(variable) for name, (file, variable) in links}
    held = {**part.get("guessed", {}), **(part["kwargs"] or {})}
    held = {name: value for name, value in held.items() if not is_withheld(value)}
    held = revived(held, functools.partial(_class_at, recipe=recipe))
    return held | {name: value for name, value in linked.items() if value is not None}


def _script(file: str, recipe: Data) -> Script:
    if not (file.endswith(".py") and os.path.isfile(file)):
        raise CannotRebuild(
            f"its env needs the script {file}, which is not here. "
            "Run replay in the folder that training ran in"
        )
    if not _may_run(file, recipe):
        raise CannotRebuild(f"its env needs the script {file}. {UNTRUSTED}")
    return script_at(Path(file), recipe.get("argv", ()), recipe.get("globals", {}))


def _whole(arguments: object, owner: str = "the env") -> Any:
    if is_withheld(arguments):
        raise CannotRebuild(f"{owner} was built with text that this file does not have")
    if not is_whole(pack(arguments)[0]):
        raise CannotRebuild(f"{owner} was built with arguments that a file cannot hold")
    return arguments


def _import(module: str) -> ModuleType:
    if not is_importable(f"{module}:"):
        raise CannotRebuild("its env is defined in a script, which replay does not run as a whole")
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CannotRebuild(f"its env needs {module}, which cannot be imported ({error})") from None


def _class_at(part: Data, recipe: Data) -> Any:
    entry_point = part["entry_point"]
    module, _, name = entry_point.partition(":")
    if "<" in name:
        raise CannotRebuild(f"its env comes from {entry_point}, which cannot be imported")
    first, *rest = name.split(".")
    if part.get("script"):
        script = _script(part["script"], recipe)
        top = script.get(first) if script.slicer.defines_class(first) else None
    elif module == "__main__" and recipe.get("notebook_name"):
        top = getattr(sys.modules[module], first, None)
    else:
        top = getattr(_import(module), first)
    if top is None:
        raise CannotRebuild(f"{part.get('script') or 'this process'} defines no class {first}")
    return functools.reduce(getattr, rest, top)


def _env_class(part: Data, recipe: Data) -> type:
    kind = _class_at(part, recipe)
    if not (isinstance(kind, type) and issubclass(kind, env_types())):
        raise CannotRebuild(
            f"replay refuses to call {part['entry_point']}, which is neither a registered id "
            "nor an env or wrapper class"
        )
    return kind
