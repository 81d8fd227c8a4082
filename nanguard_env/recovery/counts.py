"""Counts of steps and faults, and the budget that they are held to."""

from collections import Counter, deque
from collections.abc import Iterable
from typing import Any

from .event import FaultEvent

EPISODE_WINDOW, MIN_EPISODES = 100, 20
STEP_WINDOW, MIN_STEPS = 1000, 500
_TOTALS = ("steps", "episodes", "faults", "bridged", "cut", "retried", "raised", "incidents")
_TABLES = ("by_kind", "by_field")

Stats = dict[str, Any]


class Counts:
    """The faults that one guard has seen."""

    def __init__(self) -> None:
        self._totals: Counter[str] = Counter()
        self._by_kind: Counter[str] = Counter()
        self._by_field: Counter[str] = Counter()

    def add(self, event: FaultEvent) -> None:
        """Count one faulty call."""
        recorded = int(event.path is not None)
        self._totals.update({"faults": 1, event.decision.response: 1, "incidents": recorded})
        self._by_kind.update(fault.kind for fault in event.faults)
        self._by_field.update(fault.field for fault in event.faults)

    def as_stats(self) -> Stats:
        """The counts, as a plain dict in which steps and episodes are 0."""
        totals = {name: self._totals[name] for name in _TOTALS}
        return {**totals, "by_kind": dict(self._by_kind), "by_field": dict(self._by_field)}


def total(stats: Iterable[Stats]) -> Stats:
    """The sum of several guards' stats."""
    stats = list(stats)
    tables = {key: dict(sum((Counter(one[key]) for one in stats), Counter())) for key in _TABLES}
    return {key: sum(one[key] for one in stats) for key in _TOTALS} | tables


class Budget:
    """Holds cut episodes to `share` of the recent ones, and bridged steps to half of that."""

    def __init__(self, share: float, sub_envs: int) -> None:
        self.share, self._sub_envs = share, sub_envs
        self._cut: deque[int] = deque()
        self._bridged: deque[int] = deque()

    def spend_episode(self, episode: int) -> str | None:
        """Note that this episode is cut. Returns what was overspent, if anything."""
        spent, seen = _recent(self._cut, episode, EPISODE_WINDOW)
        if seen >= MIN_EPISODES and spent > self.share * seen:
            return f"{spent} of the last {seen} episodes were cut short"
        return None

    def spend_step(self, step: int) -> str | None:
        """Note that this step is bridged. Returns what was overspent, if anything."""
        spent, seen = _recent(self._bridged, step, STEP_WINDOW * self._sub_envs)
        if seen >= MIN_STEPS * self._sub_envs and spent > self.share / 2 * seen:
            return f"{spent} of the last {seen} steps were bridged"
        return None


def _recent(events: deque[int], now: int, window: int) -> tuple[int, int]:
    events.append(now)
    while events[0] <= now - window:
        events.popleft()
    return len(events), min(now, window)
