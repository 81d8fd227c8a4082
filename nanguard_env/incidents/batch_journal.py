from collections import deque

from gymnasium import Space

from ..checks import Transition
from ..spaces import row_of, unpack_as
from ..values import Packed
from .journal import LEAD_UP_STEPS, LeadUp


class BatchJournal:
    """The latest calls of a batch, within a limit. They give a lead-up, but do not replay."""

    def __init__(self, spaces: tuple[Space, Space], no_replay: str, max_mb: float) -> None:
        self._spaces: list[Space] = [*spaces, Space()]
        self._no_replay, self._max_bytes = no_replay, max_mb * 1e6
        self._calls: deque[tuple[Packed, Packed, Packed]] = deque(maxlen=LEAD_UP_STEPS)

    def add(self, actions: Packed, observations: Packed, rewards: Packed) -> None:
        cost = 500 + len(actions[1]) + len(observations[1]) + len(rewards[1])
        while self._calls and cost * (len(self._calls) + 1) > self._max_bytes:
            self._calls.popleft()
        self._calls.append((actions, observations, rewards))

    def lead_up(self, whose: Transition) -> LeadUp:
        if (row := whose.sub_env) is None:
            return []
        calls = (zip(self._spaces, call, strict=True) for call in self._calls)
        return [tuple(row_of(s, unpack_as(s, batch), row) for s, batch in call) for call in calls]

    def recording(self, options: object, layers: object) -> str:
        return self._no_replay
