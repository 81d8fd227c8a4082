"""How long a run may be traced. A trace is slow, so each is bounded, and so is their number."""

import dataclasses
import math
from collections.abc import Iterable

TRIES = (10.0, 5000), (20.0, 20_000), (40.0, 100_000)  # the seconds and calls that each may take


@dataclasses.dataclass
class Allowance:
    """What is left of one try. A call is a step of an env, or an update of a learner."""

    seconds: float = math.inf
    calls: float = math.inf

    @property
    def is_spent(self) -> bool:
        return self.seconds <= 0 or self.calls <= 0

    def end(self) -> None:
        self.seconds = 0


class Schedule:
    """The tries at one bug. Each is longer than the last, for a fault that comes rarely."""

    def __init__(self, tries: Iterable[tuple[float, int]] | None = None) -> None:
        self._left = list(TRIES if tries is None else tries)

    def __bool__(self) -> bool:
        return bool(self._left)

    def next_try(self) -> Allowance:
        """Call this only while it is true."""
        return Allowance(*self._left.pop(0))

    def end(self) -> None:
        """Drop the tries that are left, as the source is known."""
        self._left.clear()
