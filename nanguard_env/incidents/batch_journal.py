"""The latest calls of a batch. They are for the lead-up only, since a batch does not replay."""

from collections import deque

from gymnasium import Space

from ..checks.transition import Transition
from ..spaces.rows import row_of
from ..values.packed import Packed, unpack
from .journal import LEAD_UP_STEPS, LeadUp


class BatchJournal:
    """Keeps as many calls as fit in its limit, up to a whole lead-up."""

    def __init__(self, action: Space, observation: Space, max_mb: float, no_replay: str) -> None:
        self._spaces: list[Space] = [action, observation, Space()]
        self._max_bytes, self._no_replay = max_mb * 1e6, no_replay
        self._calls: deque[tuple[Packed, Packed, Packed]] = deque(maxlen=LEAD_UP_STEPS)

    def add(self, actions: Packed, observations: Packed, rewards: Packed) -> None:
        """Note a reset or step that has been made."""
        cost = 500 + len(actions[1]) + len(observations[1]) + len(rewards[1])
        while self._calls and cost * (len(self._calls) + 1) > self._max_bytes:
            self._calls.popleft()
        self._calls.append((actions, observations, rewards))

    def lead_up(self, whose: Transition) -> LeadUp:
        """The latest calls, as that transition's sub-env saw them."""
        if (row := whose.sub_env) is None:
            return []
        calls = (zip(self._spaces, map(unpack, call), strict=True) for call in self._calls)
        return [tuple(row_of(space, batch, row) for space, batch in call) for call in calls]

    def recording(self, options: object, layers: object) -> str:
        """Why there is none."""
        return self._no_replay
