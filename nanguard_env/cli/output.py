"""Printing, for people and for programs. Users' text is never taken as markup."""

import contextlib
import dataclasses
import math
import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from rich import box
from rich.console import Console
from rich.progress import Progress as Bar
from rich.table import Table
from rich.text import Text

from ..debug.origin.result import Origin
from ..debug.replay.run import Progress
from ..errors import printable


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
            self.line(f"{indent}      {origin.source}", "bold")
        for name, value in origin.inputs.items():
            self.line(f"{indent}  {name} = {value}")

    @contextlib.contextmanager
    def progress(self, label: str) -> Iterator[Progress]:
        console = Console(stderr=True)
        with Bar(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)


def shortest(path: object) -> str:
    """The path, relative to here if it is beneath here."""
    return str(path).removeprefix(os.getcwd() + os.sep)


def plain(value: object) -> Any:
    """Strict JSON, in which NaN and infinity are strings."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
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
