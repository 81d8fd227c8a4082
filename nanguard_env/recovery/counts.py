"""Counts of steps and faults, and the budget that they are held to."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from .event import FaultEvent

# A shorter window stops runs that it should not, and a longer one is slow to stop the others.
EPISODE_WINDOW, MIN_EPISODES = 100, 20
STEP_WINDOW, MIN_STEPS = 1000, 500
_RESPONSES = ("bridged", "cut", "retried", "raised")
_TOTALS = ("steps", "episodes", "faults", *_RESPONSES, "incidents", "outliers")

Stats = dict[str, Any]


def count(stats: Stats, event: FaultEvent) -> None:
    """Add one faulty call to the stats."""
    stats["incidents"] += event.path is not None
    if event.decision.response == "warned":
        stats["outliers"] += 1
        return
    stats["faults"] += 1
    stats[event.decision.response] += 1
    for fault in event.faults:
        for table, key in ((stats["by_kind"], fault.kind), (stats["by_field"], fault.field)):
            table[key] = table.get(key, 0) + 1


def total(stats: Iterable[Stats]) -> Stats:
    """The sum of any number of guards' stats."""
    stats = list(stats)
    summed: Stats = {key: sum(one[key] for one in stats) for key in _TOTALS}
    for key in ("by_kind", "by_field"):
        table = summed.setdefault(key, {})
        for name, number in (item for one in stats for item in one[key].items()):
            table[name] = table.get(name, 0) + number
    return summed


class Budget:
    """Holds cut episodes to `share` of the recent ones, and bridged steps to half of that."""

    def __init__(self, share: float, sub_envs: int) -> None:
        self.share, self._sub_envs = share, sub_envs
        self._cut: deque[int] = deque()
        self._bridged: deque[int] = deque()

    def spend_episode(self, episode: int) -> str | None:
        """Note that this episode is cut. Returns what was overspent, if anything."""
        spent, seen = _recent(self._cut, episode, EPISODE_WINDOW * self._sub_envs)
        # One bad moment may cut every sub-env's first episode, so each is given a second.
        if seen >= MIN_EPISODES + 2 * (self._sub_envs - 1) and spent > self.share * seen:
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
