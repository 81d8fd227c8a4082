"""The line that tells people how to replay an incident. A file supplies values, never syntax."""

import contextlib
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from ..options import Options

# No shell gives a meaning to any of these inside quotes.
_TARGET = re.compile(r"(?!-)[\w ()+,./:=@\\\[\]~'&#-]+:[\w./-]+")


def replay_command(path: Path | None, recipe: dict[str, Any]) -> str:
    """For the shell; or, where the env lives in a notebook, for Python."""
    name = recipe.get("notebook_name")
    is_name = isinstance(name, str) and name.isidentifier()
    target = env_target(recipe) if recipe.get("needs_factory") else None
    if is_name or "ipykernel" in sys.modules:
        env = f", env={name}" if is_name else f", env={target!r}" if target else ""
        return f"import nanguard_env as ng; ng.replay({str(path)!r}{env})"
    return f"nanguard replay {quoted(path)}" + (f" --env {quoted(target)}" if target else "")


def list_command(directory: Path) -> str:
    """The line that lists this folder's incidents, from the current folder."""
    with contextlib.suppress(ValueError, OSError):
        directory = directory.relative_to(Path.cwd())
    is_default = str(directory) == Options.record_dir
    return "nanguard list" if is_default else f"nanguard list {quoted(directory)}"


def env_target(recipe: dict[str, Any]) -> str | None:
    """What `--env` should be, if the recipe knows, and it has the form of one."""
    factory = recipe.get("factory")
    target = factory.get("target") if isinstance(factory, dict) else None
    return target if isinstance(target, str) and _TARGET.fullmatch(target) else None


def quoted(argument: object, windows: bool = os.name == "nt") -> str:
    """One argument for a POSIX shell, or for both cmd and PowerShell."""
    text = str(argument)
    text = os.path.join(".", text) if text.startswith("-") else text
    if not windows:
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w./:\\-]+", text) else f'"{text}"'
