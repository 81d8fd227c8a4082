"""Matching the arguments that we have to what a class or function takes."""

import copy
import enum
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

from ...capture.arguments import is_config_class, is_stored
from ...errors import NanGuardError
from ...incidents.tags import MEMBER, OBJECT, TABLE

_CONFIGS = ("config", "env_config")


class MissingArguments(NanGuardError):
    """The text says which, and how to give them."""


def fitted(
    make: Callable[..., object], recorded: dict[str, Any], given: dict[str, Any], taken: int = 0
) -> dict[str, Any]:
    """Keywords for `make`, after `taken` unnamed ones: those given, and the recorded that fit."""
    name = getattr(make, "__name__", "The env")
    parameters = list(inspect.signature(make).parameters.values())
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
    named = [p for p in parameters[taken:] if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    known = [one.name for one in named]
    if unknown := [key for key in given if key not in known and not takes_any]:
        takes = ", ".join(known) or "none"
        raise NanGuardError(f"{name} takes no argument {unknown[0]!r}. It takes: {takes}.")
    usable = {k: v for k, v in recorded.items() if (k in known or takes_any) and is_stored(v)}
    keywords = usable | given
    missing = [one.name for one in named if one.default is one.empty and one.name not in keywords]
    if len(missing) == 1 and missing[0] in _CONFIGS:  # RLlib's idiom, where it may be empty
        return keywords | {missing[0]: {}}
    if missing:
        flags = " ".join(f"--arg {one}=VALUE" for one in missing)
        raise MissingArguments(
            f"{name} needs a value for {', '.join(missing)}. Give {flags}, "
            "or name a function that takes no arguments and returns the env."
        )
    return keywords


def revived(value: Any, find_class: Callable[[dict[str, Any]], Any]) -> Any:
    """A stored argument as it was. This runs no code of a config's class."""

    def inner(item: Any) -> Any:
        return revived(item, find_class)

    if type(value) in (list, tuple):
        return type(value)(map(inner, value))
    if type(value) is not dict:
        return copy.deepcopy(value)
    if TABLE in value:
        return _table(value)
    if MEMBER in value and issubclass(kind := find_class(value[MEMBER]), enum.Enum):
        return kind[value["name"]]
    if OBJECT in value and is_config_class(kind := find_class(value[OBJECT])):
        made = kind() if kind is types.SimpleNamespace else object.__new__(kind)
        vars(made).update(inner(value["fields"]))
        return made
    return {key: inner(item) for key, item in value.items()}


def _table(stored: dict[str, Any]) -> Any:
    pandas = importlib.import_module("pandas")
    index, *columns = (
        pandas.Series(values, name=name).astype(dtype).copy()
        for name, dtype, values in (stored["index"], *stored["columns"])
    )
    table = pandas.concat(columns, axis=1) if stored[TABLE] == 2 else columns[0]
    return table.set_axis(pandas.Index(index))
