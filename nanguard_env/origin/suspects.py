"""The line whose float error came just before a fault, and at no healthy time."""

from ..user_code import Line
from .origin import Origin
from .source import Site

Lines = tuple[Line, ...]  # the one that erred, and then its callers


class Suspects:
    """Time is in calls. A line that erred over `patience` calls ago, with no fault, is routine."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._first: dict[Lines, tuple[int, str]] = {}  # when each first erred, and the message

    def add(self, lines: Lines, message: str, now: int) -> None:
        if lines:
            self._first.setdefault(lines, (now, message))

    def take(self, kind: str, now: int) -> Origin | None:
        """Call this at each fault. Returns the only recent line that can have made its kind."""
        recent = [k for k, (call, _) in self._first.items() if now - call <= self._patience]
        messages = {lines: self._first.pop(lines)[1] for lines in recent}
        fitting = [lines for lines in recent if _can_make(messages[lines], kind)]
        if len({lines[0] for lines in fitting}) != 1:
            return None
        lines = fitting[0]
        explanation = (
            f"This line is a suspect: NumPy reported `{messages[lines]}` there just before the "
            "fault, and at no healthy time since the first fault."
        )
        return Site("call", *lines[0], "", callers=lines[1:]).origin("suspect", explanation)


def _can_make(message: str, kind: str) -> bool:
    makes_nan = message.startswith("invalid")
    return {"nan": makes_nan, "inf": not makes_nan, "simulator": True}.get(kind, False)
