"""Printing, for people and for programs. Users' text is never taken as markup."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from ..errors import NanGuardError
from ..origin import Origin
from ..readable import printable

if TYPE_CHECKING:
    from ..replay.player import Progress

_SECONDS_BETWEEN_LINES = 5


class Output:
    """The terminal. A quiet one prints nothing, which leaves room for JSON."""

    def __init__(self, quiet: bool) -> None:
        self._console = Console(quiet=quiet, highlight=False, soft_wrap=True)

    def line(self, text: str = "", style: str = "") -> None:
        """A line that is never broken, so that a path or command in it can be copied."""
        self._console.print(Text(printable(text), style))

    def prose(self, text: str, style: str = "", indent: str = "") -> None:
        wrapper = textwrap.TextWrapper(min(self._console.width, 100), indent, " " * len(indent))
        wrapper.break_long_words = wrapper.break_on_hyphens = False
        for line in wrapper.wrap(text):
            self.line(line, style)

    def table(self, header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for title in header:
            table.add_column(Text(title), overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(str(cell))) for cell in row))
        self._console.print(table, soft_wrap=False)

    def origin(self, origin: Origin, indent: str = "") -> None:
        self.prose(origin.explanation, indent=f"{indent}Origin: ")
        if origin.file is not None:
            self.line(f"{indent}  {shortest(origin.file)}:{origin.line}", "cyan")
        if origin.source:
            self.line(f"{indent}      {origin.source}", "bold")
        for name, value in origin.inputs.items():
            self.line(f"{indent}  {name} = {value}")
        for file, line, text in origin.callers:
            self.line(f"{indent}  called from {shortest(file)}:{line}  {text}")

    @contextlib.contextmanager
    def progress(self) -> Iterator["Progress"]:
        """A bar in a terminal. A log gets a line now and then."""
        console = Console(stderr=True)
        if not console.is_terminal:
            yield _occasional_lines()
            return
        with Bar(console=console, transient=True) as bar:
            task = bar.add_task("Starting", total=None)
            yield lambda stage, n, total: bar.update(
                task, description=stage, completed=n, total=total
            )


def _occasional_lines() -> "Progress":
    latest = time.monotonic()

    def show(stage: str, done: int, total: int) -> None:
        nonlocal latest
        if time.monotonic() - latest > _SECONDS_BETWEEN_LINES:
            latest = time.monotonic()
            print(f"{stage}: {done / total:.0%}", file=sys.stderr)

    return show


def shortest(path: object) -> str:
    """The path, relative to here if it is beneath here."""
    return str(path).removeprefix(os.getcwd() + os.sep)


def plain(value: object) -> Any:
    """Strict JSON, in which NaN and infinity are strings."""
    if dataclasses.is_dataclass(value):
        value = {k: v for k, v in vars(value).items() if k != "term" or v}  # few faults have one
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    is_json = isinstance(value, str | int | None) or (type(value) is float and math.isfinite(value))
    return value if is_json else str(value)


def require_report_extra(*modules: str) -> None:
    """Refuse to go on without the libraries that draw."""
    if not all(map(importlib.util.find_spec, modules)):
        raise NanGuardError(
            "This needs the extra 'report'. In a clone of nanguard_env: pip install \".[report]\""
        )
