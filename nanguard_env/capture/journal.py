"""What an env was asked to do and what it answered, kept within a memory limit."""

import contextlib
import copy
import functools
import io
import itertools
import pickle
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..faults import Inspection, Transition
from ..incidents.recording import DIGEST, FAULTY, UNCHECKED, Recording
from ..values import NONE, Form, Packed, Series, footprint, join, pack, size, unpack
from .checkpoints import Checkpoints
from .generators import OwnGenerators
from .global_generators import GlobalDraws, state_of

LEAD_UP_STEPS = 64
LeadUp = list[tuple[Any, Any, Any]]
"""One agent's latest actions, observations and rewards, the faulty ones last."""

# A call is six items in a row of one flat list, which is far cheaper to fill and to slice than a
# list of tuples: the action's form and bytes, the observation's, the reward, and whether it ended.
_WIDTH, _MAX_CALLS = 6, 2048
# What the Python objects around the data take.
_CALL_BYTES, _EPISODE_BYTES, _ITEM_BYTES = 400, 460, 50
_SNAPSHOT_BYTES = 2750  # not what it takes here, but once an incident is written
_CHECKPOINT_SHARE = 0.2  # of the limit, that the episodes between two checkpoints take
_CHECKED_BYTES = 16_000  # a step, on average. A CRC of each camera frame costs as much as 8 copies
_CONTEXT_STEPS = 1000  # reaches back to a capture of the global generators


class _Episode:
    __slots__ = ("actions", "bytes", "calls", "digests", "extras", "marks", "snapshots")

    def __init__(self) -> None:
        # Pickle only shrinks our own tuples here, in memory. None of it reaches a file.
        self.marks: list[bytes] = []
        self.actions: list[bytes] = []
        self.digests: list[bytes] = []  # while it lasts, of the calls that are no longer whole
        self.snapshots: list[Any] = []  # flat too: the call, the name, and the snapshot's three
        self.extras: list[tuple[int, str, bytes]] = []  # the call, and a mark's key and value
        self.calls = self.bytes = 0

    def __deepcopy__(self, memo: object) -> "_Episode":
        twin = _Episode()
        for name in self.__slots__:
            setattr(twin, name, copy.copy(getattr(self, name)))  # the items never change
        return twin


class Journal:
    """The latest calls of one env are kept whole. Older ones keep their action and a digest.

    A quarter of the limit is for whole calls. Past the rest, the oldest episodes go.
    """

    _has_new_forms = False

    def __init__(self, env: object, max_mb: float) -> None:
        self.env = env
        self._checkpoints: Checkpoints | None = None
        self._checkpoint_in: _Episode | None = None  # the episode at whose start it was taken
        self._until_checkpoint = max_mb * 1e6 * _CHECKPOINT_SHARE
        self._own, self._draws = OwnGenerators(env), GlobalDraws()
        self.watching = True  # whether `keep_snapshots` must be called before each step
        self._max_bytes = max_mb * 1e6
        self._room = self._max_bytes * 0.75
        self._past: deque[_Episode] = deque()
        self._episode: _Episode | None = None
        self._entries: list[Any] = []
        self._bytes = self._capacity = self._chores_at = 0
        self._from_birth = True
        self._gap = "the guard never saw the env's reset"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has only the running episode, so that its cost does not grow with the run."""
        state = vars(self).copy()
        if self._past:
            state.update(_past=deque(), _from_birth=False)
            state.update(_bytes=self._episode.bytes if self._episode else 0)
            if self._checkpoint_in is not self._episode:
                state.update(_checkpoint_in=None, _until_checkpoint=0)
        return state

    def __deepcopy__(self, memo: dict[int, Any]) -> "Journal":
        twin = memo[id(self)] = object.__new__(type(self))
        memo[id(self._entries)] = list(self._entries)  # the items never change
        vars(twin).update(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def keep_attributes(self) -> None:
        """From now on, keep what replay needs of the env's attributes too."""
        with contextlib.suppress(Exception):  # an env can hold anything, and the run matters more
            self._checkpoints = checkpoints = Checkpoints(self.env, self._max_bytes)
            self._draws = GlobalDraws(checkpoints.uses_torch)
            self._room = self._max_bytes * 0.75 - checkpoints.size

    def was_bad_at_birth(self, address: tuple[Any, ...]) -> bool | None:
        """Whether an attribute held a NaN or an infinity then. None, if that is not known."""
        return self._checkpoints.was_bad_at_birth(address) if self._checkpoints else None

    def before_reset(self, seed: int | None, options: object) -> None:
        self._mark_newborn()
        self._keep_actions(self._entries)
        ended = self._episode
        if ended is not None:
            ended.digests.clear()
            self._past.append(ended)
            self._until_checkpoint -= ended.bytes
        elif self._entries:
            self._from_birth, self._until_checkpoint = False, 0
        self._entries, self._episode = [], _Episode()
        self._mark((seed, pack(options, exact=True)), self._own.before_reset(), _EPISODE_BYTES)
        is_due = self._draws.begin_episode(ended.calls if ended else _CONTEXT_STEPS)
        self._chores_at = 0 if self.watching else self._capacity
        if checkpoints := self._checkpoints:
            checkpoints.glance()
            if self._until_checkpoint <= 0:
                self._take_checkpoint(checkpoints)
        if is_due or self.watching:
            self.keep_snapshots()

    def keep_snapshots(self) -> None:
        """Before a call, keep the state of each global generator that replay will need."""
        checkpoints = self._checkpoints
        if checkpoints and checkpoints.watching and (changes := checkpoints.set_from_outside()):
            self._keep_extra("attributes", pack(changes))
        for name, snapshot in self._draws.before_call():
            if episode := self._episode:
                call = episode.calls + len(self._entries) // _WIDTH
                episode.snapshots += call, name, snapshot[0], snapshot[1], snapshot[2]
                self._spend(episode, _SNAPSHOT_BYTES * (2 if name == "torch" else 1))

    def keep_keywords(self, keywords: dict[str, object]) -> None:
        """Before a call, keep the arguments that only this env takes."""
        if keywords:
            self._keep_extra("keywords", pack(keywords, exact=True))

    def add(self, action: Packed, observation: Packed, reward: float, ended: int) -> None:
        """Note a reset or step that has been made. `ended` is a bool, or FAULTY."""
        entries = self._entries
        entries += action[0], action[1], observation[0], observation[1], reward, ended
        if len(entries) >= self._chores_at:
            self._do_chores()

    def room(self) -> int:
        """How many calls `add_all` may be given."""
        return 0 if self.watching else max((self._chores_at - len(self._entries) - 1) // _WIDTH, 0)

    def add_all(
        self,
        forms: tuple[Form, Form],
        actions: Sequence[bytes],
        observations: Sequence[bytes],
        rewards: Sequence[float],
    ) -> None:
        """Note steps that have ended nothing. Their actions have one form, and their views too."""
        calls: list[Any] = [forms[0], None, forms[1], None, None, False] * len(rewards)
        calls[1::_WIDTH], calls[3::_WIDTH], calls[4::_WIDTH] = actions, observations, rewards
        self._entries += calls

    def add_inspected(self, action: Packed, inspections: list[Inspection]) -> None:
        """Note a call that has had the careful look."""
        (one,) = inspections
        ended = FAULTY if one.faults or one.outliers else one.raw.ended
        self.add(action, one.observation, one.logged_reward, ended)

    def latest_digest(self) -> np.void:
        """What the latest call returned, in the form of a recording."""
        return _digests(self._entries[-_WIDTH:])[0]

    def lead_up(self, whose: Transition) -> LeadUp:
        """The latest calls, as that transition's agent saw them."""
        calls = _rows(self._entries[-LEAD_UP_STEPS * _WIDTH :], _WIDTH)
        return [(unpack(call[0:2]), unpack(call[2:4]), call[4]) for call in calls]

    def recording(self, options: dict[str, Any], layers: list[str] | None) -> Recording | str:
        """What replay needs, or why there is no such thing."""
        self._mark_newborn()
        if self._episode is None:
            return self._gap
        episodes, earlier_calls = [self._episode], 0
        needed = None if self._checkpoint_in is self._episode else self._checkpoint_in
        for episode in reversed(self._past):
            if not self._from_birth and earlier_calls > _CONTEXT_STEPS and needed is None:
                break  # with no state to start from, more of them would not help
            needed = None if episode is needed else needed
            episodes.append(episode)
            earlier_calls += episode.calls
        episodes.reverse()
        actions, marks = Series.of(self._actions(episodes)), Series.of(_marks(episodes))
        latest = _digests(self._entries).tobytes()
        digests = np.frombuffer(b"".join([*self._episode.digests, latest]), DIGEST)
        tracked = self._draws.watched
        recording = Recording(actions, marks, digests, self._from_birth, tracked, options, layers)
        if self._checkpoints:
            firsts = itertools.accumulate((episode.calls for episode in episodes), initial=0)
            starts = (
                n for n, one in zip(firsts, episodes, strict=False) if one is self._checkpoint_in
            )
            recording.states = self._checkpoints.states(next(starts, None))
        return recording

    def _take_checkpoint(self, checkpoints: Checkpoints) -> None:
        self._checkpoint_in = self._episode if checkpoints.take() else None
        self._until_checkpoint = self._max_bytes * _CHECKPOINT_SHARE
        self._room = self._max_bytes * 0.75 - checkpoints.size

    def _keep_extra(self, key: str, value: Packed) -> None:
        if episode := self._episode:
            call, kept = episode.calls + len(self._entries) // _WIDTH, pickle.dumps(value)
            episode.extras.append((call, key, kept))
            self._spend(episode, len(kept) + 3 * _ITEM_BYTES)

    def _actions(self, episodes: list[_Episode]) -> Iterator[Packed]:
        size_of = functools.lru_cache(size)
        for episode in episodes:
            for forms, data in map(pickle.loads, episode.actions):
                stream = io.BytesIO(data)
                yield from ((form, stream.read(size_of(form))) for form in forms)
        yield from zip(self._entries[0::_WIDTH], self._entries[1::_WIDTH], strict=True)

    def _do_chores(self) -> None:
        entries = self._entries
        pause = self._draws.after_call() if self.watching else _MAX_CALLS
        self.watching = bool(self._draws.watched)
        if self._checkpoints and self._checkpoints.watching:
            self._checkpoints.after_call()
            self.watching, pause = True, 0
        if len(entries) >= self._capacity:
            calls = self._calls_that_fit(entries[-_WIDTH:])
            self._capacity = calls * _WIDTH
            kept = (min(LEAD_UP_STEPS, calls - 1 - calls // 3) + 1) * _WIDTH
            old, self._entries = entries[:-kept], entries[-kept:]
            if old and self._episode is not None:
                period = len(old[3]) // _CHECKED_BYTES + 1
                first = self._episode.calls
                self._episode.digests.append(_digests(old, period, first).tobytes())
                self._keep_actions(old)
        self._chores_at = min(len(self._entries) + pause * _WIDTH, self._capacity)

    def _calls_that_fit(self, like: list[Any]) -> int:
        """How many such calls may be kept whole. Each is counted as if it had forms of its own."""
        forms = footprint(like[0]) + footprint(like[2]) if self._has_new_forms else 0
        cost = _CALL_BYTES + 2 * len(like[1]) + len(like[3]) + forms
        return int(min(max(self._max_bytes / 4 / cost, 3), _MAX_CALLS))

    def _make_room_for(self, like: list[Any]) -> None:
        """Keep no more calls whole than would fit, if all were like this one."""
        self._capacity = min(self._capacity, self._calls_that_fit(like) * _WIDTH)
        self._chores_at = min(self._chores_at, self._capacity)

    def _keep_actions(self, entries: list[Any]) -> None:
        if episode := self._episode:
            forms, data = entries[0::_WIDTH], b"".join(entries[1::_WIDTH])
            episode.actions.append(pickle.dumps((forms, data)))
            episode.calls += len(forms)
            self._spend(episode, len(episode.actions[-1]) + _ITEM_BYTES)

    def _mark(self, reset: object, states: dict[str, Any], overhead: int) -> None:
        if episode := self._episode:
            episode.marks.append(pickle.dumps((reset, states)))
            self._spend(episode, len(episode.marks[-1]) + overhead)

    def _mark_newborn(self) -> None:
        if states := self._own.newborn():
            self._mark(None, states, _ITEM_BYTES)

    def _spend(self, episode: _Episode, cost: int) -> None:
        episode.bytes += cost
        self._bytes += cost
        while self._bytes + episode.calls * DIGEST.itemsize > self._room:
            self._from_birth = False
            if not self._past:
                self._episode, self._bytes = None, 0
                self._checkpoint_in, self._until_checkpoint = None, 0
                self._gap = (
                    f"the episode outgrew max_history_mb={self._max_bytes / 1e6:g}; "
                    "raise that, or give the env a time limit"
                )
                return
            dropped = self._past.popleft()
            self._bytes -= dropped.bytes
            if dropped is self._checkpoint_in:
                self._checkpoint_in, self._until_checkpoint = None, 0


def _rows(flat: list[Any], width: int) -> Iterator[Any]:
    return zip(*[iter(flat)] * width, strict=True)


def _digests(entries: list[Any], period: int = 1, first_step: int = 0) -> np.ndarray:
    """Only a step that is a multiple of `period` gets a checksum."""
    digests = np.full(len(entries) // _WIDTH, UNCHECKED, DIGEST)
    checked = slice(-first_step % period, None, period)
    digests["checksum"][checked] = list(map(zlib.crc32, entries[3::_WIDTH][checked]))
    digests["reward"] = entries[4::_WIDTH]
    digests["ended"] = entries[5::_WIDTH]
    return digests


def _marks(episodes: list[_Episode]) -> Iterator[Packed]:
    keys, first = ["call", "reset", "generators"], 0
    for episode in episodes:
        for reset, states in map(pickle.loads, episode.marks):
            how = NONE if reset is None else join(["seed", "options"], [pack(reset[0]), reset[1]])
            yield join(keys, [pack(first), how, pack(states)])
        for call, name, *snapshot in _rows(episode.snapshots, 5):
            yield join(keys, [pack(first + call), NONE, pack({name: state_of(name, *snapshot)})])
        for call, key, value in episode.extras:
            yield join([*keys, key], [pack(first + call), NONE, pack({}), pickle.loads(value)])
        first += episode.calls
