"""The places where an env keeps values between steps: its attributes, and its modules' globals."""

import contextlib
import dataclasses
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import gymnasium as gym

from ...stack import layers
from ...user_code import UserCode
from .numbers import CONTAINERS, is_number

_MAX_OBJECTS = 2000


@dataclasses.dataclass(frozen=True)
class Holder:
    """The way from an env, or a module, to one value that it keeps."""

    name: str = dataclasses.field(compare=False)
    root: int | str  # a layer of the env, counted from the inside, or the name of a module
    steps: tuple[tuple[bool, Any], ...] = ()  # from the root: (is it an attribute, its name or key)

    def read(self, env: object) -> Any:
        value: Any = sys.modules.get(self.root) if isinstance(self.root, str) else None
        try:
            value = value or list(layers(env))[-1 - int(self.root)]
            for is_attribute, key in self.steps:
                value = getattr(value, key) if is_attribute else value[key]
        except (AttributeError, LookupError, TypeError, ValueError):
            return None
        return value

    def then(self, is_attribute: bool, key: object) -> "Holder":
        name = f"{self.name}.{key}".lstrip(".") if is_attribute else f"{self.name}[{key!r}]"
        return Holder(name, self.root, (*self.steps, (is_attribute, key)))


def holders(
    env: object, user_code: UserCode, files: set[str], names: set[str]
) -> Iterator[tuple[Holder, Any]]:
    """Each holder of a number, an array or a list of them, nearest to the env first.

    Of the user's modules, it looks into those `files`, and into those with one of the `names`.
    """
    stack = list(layers(env))[::-1]
    queue = [(Holder(type(w).__name__ if at else "self", at), w) for at, w in enumerate(stack)]
    queue += [
        (Holder("", name), module)
        for name, module in list(sys.modules.items())
        if (file := _file_of(module)) in files or (file and name in names and file in user_code)
    ]
    queued = {id(value) for _, value in queue}
    for holder, owner in queue:
        for child, value in _parts(holder, owner):
            if is_number(value) or (isinstance(value, CONTAINERS) and type(value) is not dict):
                yield child, value
            if id(value) in queued or len(queue) >= _MAX_OBJECTS:
                continue
            if (file := _file_of(value)) and file in user_code and child.steps[-1][1] in names:
                child = Holder("", value.__name__)
            elif not _opens(value, holder):
                continue
            queued.add(id(value))
            queue.append((child, value))


def _file_of(module: object) -> str:
    return str(vars(module).get("__file__") or "") if type(module) is types.ModuleType else ""


def _parts(holder: Holder, owner: Any) -> Iterator[tuple[Holder, Any]]:
    if isinstance(owner, dict):
        yield from ((holder.then(False, key), value) for key, value in list(owner.items()))
    elif isinstance(owner, list | tuple | deque):  # its numbers are its own; its objects are not
        for at, value in enumerate(list(owner)[:_MAX_OBJECTS]):
            if hasattr(value, "__dict__") and not is_number(value):
                yield holder.then(False, at), value
    elif isinstance(owner, types.FunctionType):
        for at, name in enumerate(owner.__code__.co_freevars):
            cell = holder.then(True, "__closure__").then(False, at).then(True, "cell_contents")
            with contextlib.suppress(ValueError):  # the cell is empty
                value = owner.__closure__[at].cell_contents  # type: ignore[index]
                yield dataclasses.replace(cell, name=f"{holder.name}'s {name}"), value
    else:
        own = getattr(owner, "__dict__", {})
        names = [*own, *getattr(type(owner), "__slots__", ())]
        shared = (item for kind in type(owner).__mro__ for item in vars(kind).items())
        names += [name for name, value in shared if is_number(value)]
        for name in dict.fromkeys(names):
            if not str(name).startswith("__") and hasattr(owner, name):
                yield holder.then(True, name), getattr(owner, name)


def _opens(value: Any, parent: Holder) -> bool:
    if isinstance(value, dict | list | tuple | deque):
        return True
    if isinstance(value, types.FunctionType):
        return value.__closure__ is not None
    if isinstance(value, type | types.ModuleType | gym.Space):
        return False
    if isinstance(parent.root, str) and isinstance(value, gym.Env):  # some other env
        return False
    has_attributes = hasattr(value, "__dict__") or hasattr(type(value), "__slots__")
    return has_attributes and not is_number(value)
