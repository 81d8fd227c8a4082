"""Counts of steps and faults, and the budget that they are held to."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from typing import Any

from .fault import Fault

EPISODE_WINDOW, MIN_EPISODES = 100, 20
STEP_WINDOW, MIN_STEPS = 1000, 500
_TOTALS = ("steps", "episodes", "faults", "bridged", "cut", "retried", "raised", "incidents")


class Tally:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self._by_kind: Counter[str] = Counter()
        self._by_field: Counter[str] = Counter()

    def count(self, faults: list[Fault], response: str, recorded: bool) -> None:
        self.totals.update({"faults": 1, response: 1, "incidents": int(recorded)})
        self._by_kind.update(fault.kind for fault in faults)
        self._by_field.update(fault.field for fault in faults)

    def as_dict(self) -> dict[str, Any]:
        totals = {name: self.totals[name] for name in _TOTALS}
        return {**totals, "by_kind": dict(self._by_kind), "by_field": dict(self._by_field)}


def total(stats: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The sum of several guards' stats."""
    tally = Tally()
    for one in stats:
        tally.totals.update({name: one[name] for name in _TOTALS})
        tally._by_kind.update(one["by_kind"])
        tally._by_field.update(one["by_field"])
    return tally.as_dict()


class Budget:
    """Holds cut episodes to `share` of the recent ones, and bridged steps to half of that."""

    def __init__(self, share: float, sub_envs: int) -> None:
        self._share, self._sub_envs = share, sub_envs
        self._cut: deque[int] = deque()
        self._bridged: deque[int] = deque()

    def spend_episode(self, episode: int) -> str | None:
        """Note that this episode is cut. Returns what was overspent, if anything."""
        spent, seen = _recent(self._cut, episode, EPISODE_WINDOW)
        if seen >= MIN_EPISODES and spent > self._share * seen:
            return f"{spent} of the last {seen} episodes were cut short"
        return None

    def spend_step(self, step: int) -> str | None:
        spent, seen = _recent(self._bridged, step, STEP_WINDOW * self._sub_envs)
        if seen >= MIN_STEPS * self._sub_envs and spent > self._share / 2 * seen:
            return f"{spent} of the last {seen} steps were bridged"
        return None


def _recent(events: deque[int], now: int, window: int) -> tuple[int, int]:
    events.append(now)
    while events[0] <= now - window:
        events.popleft()
    return len(events), min(now, window)
