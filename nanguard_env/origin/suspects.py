"""The line whose float error came just before a fault, and at no healthy time."""

from ..user_code import Line
from .origin import Origin
from .source import Site

Lines = tuple[Line, ...]  # the one that erred, and then its callers
# NumPy finds these invalid only if they are given an infinity.
_NEED_INFINITY = tuple(
    f" {name}"
    for name in ("sin", "cos", "tan", "add", "subtract", "multiply", "matmul", "dot", "reduce")
)


class Suspects:
    """Time is in calls. A line that erred over `patience` calls ago, with no fault, is routine."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._first: dict[Lines, int] = {}  # when each first erred
        self._messages: dict[Lines, set[str]] = {}

    def add(self, lines: Lines, message: str, now: int) -> None:
        if lines:
            self._first.setdefault(lines, now)
            self._messages.setdefault(lines, set()).add(message)

    def take(self, kind: str, now: int) -> Origin | None:
        """Call this at each fault. Returns the only recent line that can have made its kind."""
        recent = [lines for lines, call in self._first.items() if now - call <= self._patience]
        errors = [(lines, message) for lines in recent for message in self._messages.pop(lines)]
        for lines in recent:
            del self._first[lines]
        fitting = sorted(_fitting(errors, kind))
        if len({lines[0] for lines, _ in fitting}) != 1:
            return None
        lines, message = fitting[0]
        explanation = (
            f"This line is a suspect: NumPy reported `{message}` there just before the fault, and "
            "at no healthy time since the first fault."
        )
        return Site("call", *lines[0], "", callers=lines[1:]).origin("suspect", explanation)


def _fitting(errors: list[tuple[Lines, str]], kind: str) -> list[tuple[Lines, str]]:
    infinities = [one for one in errors if not one[1].startswith("invalid")]
    nans = [one for one in errors if one not in infinities]
    if kind == "inf":
        return infinities
    if kind not in ("nan", "simulator") or (kind == "nan" and not nans):
        return []
    # A NaN that follows an infinity is made from it, and that may be an engine's.
    return infinities or [one for one in nans if not one[1].endswith(_NEED_INFINITY)]
