"""Results that a notebook shows as text."""

from typing import Any


class Readable:
    """IPython shows its `str`, and not one long line of fields."""

    def __init_subclass__(cls) -> None:
        # IPython prefers a class's own `__repr__` to anything that it inherits.
        cls._repr_pretty_ = _show  # type: ignore[attr-defined]


def _show(result: object, printer: Any, cycle: bool) -> None:
    printer.text(printable(str(result)))


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
