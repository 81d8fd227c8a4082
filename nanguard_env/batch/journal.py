"""The journal of a batch."""

from collections import deque

from gymnasium import Space

from ..capture.journal import LEAD_UP_STEPS, LeadUp
from ..faults import Transition
from ..values import NONE, Packed
from .rows import batch_of, row_of


class BatchJournal:
    """The latest calls of a batch, within a limit. They give a lead-up, but do not replay."""

    def __init__(self, acted: Space, observed: Space, no_replay: str, max_mb: float) -> None:
        self._no_replay, self._max_bytes = no_replay, max_mb * 1e6
        self.begin(acted, observed)

    def begin(self, acted: Space, observed: Space) -> None:
        """Start anew, with the spaces of one sub-env."""
        self._spaces: list[Space] = [acted, observed, Space()]
        self._calls: deque[tuple[Packed, Packed, Packed]] = deque(maxlen=LEAD_UP_STEPS)

    def add(self, actions: Packed, observations: Packed, rewards: Packed) -> int:
        """Returns how many calls it now has."""
        cost = 500 + len(actions[1]) + len(observations[1]) + len(rewards[1])
        while self._calls and cost * (len(self._calls) + 1) > self._max_bytes:
            self._calls.popleft()
        self._calls.append((actions, observations, rewards))
        return len(self._calls)

    def amend(self, observations: Packed) -> None:
        """Replace those of the latest call, after some rows were restarted."""
        actions, _, rewards = self._calls.pop() if self._calls else (NONE, NONE, NONE)
        self._calls.append((actions, observations, rewards))

    def lead_up(self, whose: Transition) -> LeadUp:
        if (row := whose.sub_env) is None:
            return []
        calls = (zip(self._spaces, call, strict=True) for call in self._calls)
        return [tuple(row_of(s, batch_of(s, batch), row) for s, batch in call) for call in calls]

    def recording(self, options: object, layers: object) -> str:
        return self._no_replay
