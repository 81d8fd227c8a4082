"""Where a class or function is defined, in a form that another process can find it by."""

import inspect
import os
import sys
from pathlib import Path
from typing import Any

from ..patches import StandIn
from ..user_code import file_of, is_library

SCRIPT_PREFIX = "_nanguard_script_"
"""Begins the name of a module that holds only part of a script."""


def is_importable(entry_point: str) -> bool:
    """Whether it can be imported without running a script."""
    module, _, name = entry_point.partition(":")
    is_main = {"__main__", "__mp_main__"} & set(module.split("."))
    return "<" not in name and not is_main and not module.startswith(SCRIPT_PREFIX)


def entry_point_of(creator: object) -> str:
    """The `module:name` of a class or function."""
    if isinstance(creator, str):
        return creator
    module = getattr(creator, "__module__", None) or "__main__"
    return f"{module}:{getattr(creator, '__qualname__', '<callable>')}"


def place_of(creator: Any) -> dict[str, Any]:
    """Its entry point and, if importing it would run a script, the script's path."""
    module, _, name = entry_point_of(creator).partition(":")
    if is_importable(f"{module}:"):
        return {"entry_point": f"{module}:{name}", "script": None}
    # In a worker `__main__` is another script, but a function still knows its file.
    functions = [creator, *(vars(creator).values() if isinstance(creator, type) else ())]
    functions = [f.original if isinstance(f, StandIn) else f for f in functions]
    files = [file_of(f) for f in functions if inspect.isfunction(f)]
    own = [file for file in files if not is_library(file) and file != "<string>"]
    file = own[0] if own else getattr(sys.modules.get(module), "__file__", None) or ""
    return {"entry_point": f"__main__:{name}", "script": script_path(file)}


def script_path(file: str) -> str | None:
    """A notebook's cell has none."""
    return _from_start(Path(file)) if file.endswith(".py") and os.path.isfile(file) else None


def source_file(place: str) -> str:
    """That of a script or a module, as in `--env PLACE:name`."""
    if place.endswith(".py"):
        return place
    return getattr(sys.modules.get(place), "__file__", None) or f"{place.replace('.', '/')}.py"


def folder_of(kind: type) -> str:
    """Where its module was imported from, which a new process may not look in."""
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    if not file or is_library(file) or not is_importable(f"{kind.__module__}:"):
        return "."
    depth = kind.__module__.count(".") + file.endswith("__init__.py")
    return _from_start(Path(file).joinpath(*[".."] * (depth + 1)))


def _from_start(path: Path) -> str:
    """Relative to the folder that the run was started in, if it is still there and that helps."""
    path, here, script = path.resolve(), Path.cwd(), next(iter(sys.argv), "")
    has_moved = script.endswith(".py") and not os.path.isfile(script)
    is_near = path.is_relative_to(here) and not has_moved
    return (path.relative_to(here) if is_near else path).as_posix()
