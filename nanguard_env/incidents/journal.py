"""What an env was asked to do and what it answered, kept within a memory limit."""

import dataclasses
import functools
import io
import pickle
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..faults.seat import Seat
from ..spaces.frozen import NONE, Frozen, freeze, join, size, thaw
from .generators import Generators
from .series import Series

LEAD_UP_STEPS = 64
FAULTY = 2
"""In place of whether the step ended the episode."""
DIGEST = np.dtype([("checksum", "<u4"), ("reward", "<f8"), ("ended", "u1")])

Entry = tuple[Frozen, Frozen, float, Any]
"""One call of the env: action, observation, reward, and whether it ended the episode."""

_MAX_ENTRIES = 2048
_ENTRY_OVERHEAD, _BYTES_OVERHEAD, _EPISODE_OVERHEAD = 400, 50, 300  # of the Python objects
_CONTEXT_STEPS = 1000  # reaches back to a capture of the global generators


@dataclasses.dataclass
class Log:
    """All that replay needs. A call is a reset or a step; the last call is the faulty one."""

    actions: Series
    """One for each call."""
    marks: Series
    """{"call", "reset": None or {"seed", "options"}, "generators"}: what to do before a call."""
    digests: np.ndarray
    """What each call of the last episode returned."""
    from_birth: bool
    """Whether the first call is the first that the env ever got."""
    tracked: list[str]
    """The global generators whose state is known before every step."""


class _Episode:
    __slots__ = ("actions", "bytes", "calls", "marks")

    def __init__(self) -> None:
        # Pickle only packs our own tuples here, in memory. None of it reaches a file.
        self.marks: list[bytes] = []
        self.actions: list[bytes] = []
        self.calls, self.bytes = 0, _EPISODE_OVERHEAD


class Journal:
    """The latest calls are kept whole. Older ones keep their action and a digest.

    A quarter of the limit is for whole calls. Past the rest, the oldest episodes go.
    """

    def __init__(self, env: Any, max_mb: float) -> None:
        self._generators = Generators(env)
        self.watching = True
        """Whether `before_step` must be called."""
        self._max_bytes = max_mb * 1e6
        self._past: deque[_Episode] = deque()
        self._episode: _Episode | None = None
        self._digests: list[bytes] = []
        self._digest_bytes = self._bytes = 0
        self._entries: list[Entry] = []
        self._capacity = self._chores_at = 0
        self._from_birth = True
        self._gap = "the guard never saw the env's reset"

    def begin(self, seed: Any, options: Any) -> None:
        """Call before each reset."""
        self._mark_newborn()
        self._pack(self._entries)
        ended = self._episode
        if ended is not None:
            self._past.append(ended)
        elif self._entries:
            self._from_birth = False
        self._bytes -= self._digest_bytes
        self._entries, self._digests, self._digest_bytes = [], [], 0
        self._episode = _Episode()
        self._bytes += _EPISODE_OVERHEAD
        states = self._generators.before_reset(ended.calls if ended else _CONTEXT_STEPS)
        self._mark(0, (seed, freeze(options, exact=True)), states)

    def before_step(self) -> None:
        states = self._generators.before_step()
        if states and self._episode is not None:
            self._mark(self._episode.calls + len(self._entries), None, states)

    def add(self, action: Frozen, observation: Frozen, reward: float, ended: Any) -> None:
        """Call after each reset and step."""
        entries = self._entries
        entries.append((action, observation, reward, ended))
        if len(entries) >= self._chores_at:
            self._do_chores()

    def latest(self) -> np.void:
        return digest(self._entries[-1:])[0]

    def lead_up(self, seat: Seat) -> list[tuple[Any, Any, Any]]:
        """The seat's latest (action, observation, reward)s, the faulty one last."""
        entries = self._entries[-LEAD_UP_STEPS:]
        return [self._view(seat, thaw(a), thaw(o), reward) for a, o, reward, _ in entries]

    def log(self) -> Log | str:
        """What replay needs, or why there is no such thing."""
        self._mark_newborn()
        if self._episode is None:
            return self._gap
        episodes = [self._episode]
        earlier_calls = 0
        for episode in reversed(self._past):
            if not self._from_birth and earlier_calls > _CONTEXT_STEPS:
                break  # without the first episodes, more of the others would not help
            episodes.append(episode)
            earlier_calls += episode.calls
        episodes.reverse()
        digests = np.frombuffer(b"".join(self._digests) + digest(self._entries).tobytes(), DIGEST)
        return Log(
            Series.of(self._actions(episodes)),
            Series.of(_marks(episodes)),
            digests,
            self._from_birth,
            self._generators.tracked(),
        )

    def _view(self, seat: Seat, action: Any, observation: Any, reward: float) -> tuple[Any, ...]:
        return action, observation, reward

    def _actions(self, episodes: list[_Episode]) -> Iterator[Frozen]:
        size_of = functools.lru_cache(size)
        for episode in episodes:
            for packed in episode.actions:
                forms, data = pickle.loads(packed)
                stream = io.BytesIO(data)
                yield from ((form, stream.read(size_of(form))) for form in forms)
        yield from (entry[0] for entry in self._entries)

    def _do_chores(self) -> None:
        entries = self._entries
        if self.watching:
            self._generators.after_call(was_reset=len(entries) == 1)
            self.watching = self._generators.watching
        if len(entries) >= self._capacity:
            action, observation = entries[-1][:2]
            cost = _ENTRY_OVERHEAD + 2 * len(action[1]) + len(observation[1])
            self._capacity = int(min(max(self._max_bytes / 4 / cost, 3), _MAX_ENTRIES))
            kept = min(LEAD_UP_STEPS, self._capacity - 1 - self._capacity // 3) + 1
            old, self._entries = entries[:-kept], entries[-kept:]
            if old and self._episode is not None:
                self._digests.append(digest(old).tobytes())
                cost = len(self._digests[-1]) + _BYTES_OVERHEAD
                self._digest_bytes += cost
                self._bytes += cost
                self._pack(old)
        self._chores_at = 0 if self.watching else self._capacity

    def _pack(self, entries: list[Entry]) -> None:
        if self._episode is not None:
            forms, data = [e[0][0] for e in entries], b"".join([e[0][1] for e in entries])
            packed = pickle.dumps((forms, data))
            self._episode.actions.append(packed)
            self._episode.calls += len(entries)
            self._spend(len(packed) + _BYTES_OVERHEAD)

    def _mark(self, call: int, reset: Any, states: dict[str, Any]) -> None:
        if self._episode is not None:
            packed = pickle.dumps((call, reset, states))
            self._episode.marks.append(packed)
            self._spend(len(packed) + _BYTES_OVERHEAD)

    def _mark_newborn(self) -> None:
        if states := self._generators.newborn():
            self._mark(0, None, states)

    def _spend(self, cost: int) -> None:
        if self._episode is None:
            return
        self._episode.bytes += cost
        self._bytes += cost
        while self._bytes > self._max_bytes * 0.75:
            self._from_birth = False
            if not self._past:
                self._episode, self._digests = None, []
                self._bytes = self._digest_bytes = 0
                self._gap = (
                    f"the episode outgrew max_history_mb={self._max_bytes / 1e6:g}; "
                    "raise that, or give the env a time limit"
                )
                return
            self._bytes -= self._past.popleft().bytes


def digest(entries: list[Entry]) -> np.ndarray:
    digests = np.empty(len(entries), DIGEST)
    digests["checksum"] = [zlib.crc32(entry[1][1]) for entry in entries]
    digests["reward"] = [entry[2] for entry in entries]
    digests["ended"] = [FAULTY if entry[3] is FAULTY else bool(entry[3]) for entry in entries]
    return digests


def _marks(episodes: list[_Episode]) -> Iterator[Frozen]:
    first_call = 0
    for episode in episodes:
        for packed in episode.marks:
            call, reset, states = pickle.loads(packed)
            how = NONE if reset is None else join(["seed", "options"], [freeze(reset[0]), reset[1]])
            parts = [freeze(first_call + call), how, freeze(states)]
            yield join(["call", "reset", "generators"], parts)
        first_call += episode.calls
