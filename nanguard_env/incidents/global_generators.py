"""The global generators, `np.random` and `random`, which an env shares with everything else.

Asking one for its state takes 10 to 40 µs, and copying the same bytes from its memory 0.1. So a
snapshot is those bytes, and it becomes a state only when an incident is written.
"""

import contextlib
import ctypes
import pickle
import random
import struct
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_WORDS, _SPARE, _DOUBLE = struct.Struct("625I"), struct.Struct("id"), struct.Struct("d")
_PROBATION_CALLS = 100  # in which we learn whether the env draws from them
_SPARE_CAPTURE_STEPS = 1000  # they are still captured this often, for envs that draw rarely


class _Pickled(bytes):
    """The slow snapshot, of a generator whose memory we do not know."""


def _view(generator: object, twin: object, known: bytes) -> Any:
    """The memory in which `generator` holds what its twin is known to hold; None if not found."""
    if sys.implementation.name != "cpython" or type(generator) is not type(twin):
        return None
    offset = ctypes.string_at(id(twin), type(twin).__basicsize__).find(known)
    return None if offset < 0 else (ctypes.c_char * len(known)).from_address(id(generator) + offset)


class _Numpy:
    def __init__(self) -> None:
        twin_bits = np.random.MT19937(0)
        twin = np.random.RandomState(twin_bits)
        twin.standard_normal()  # which makes two, and keeps one to spare
        _, key, position, *spare = twin.get_state()
        self._bits = np.random.get_bit_generator()
        self._words = _view(self._bits, twin_bits, _WORDS.pack(*key, position))
        self._spare = _view(getattr(np.random.get_state, "__self__", 0), twin, _SPARE.pack(*spare))
        self._is_known = self._words is not None and self._spare is not None

    def snapshot(self) -> bytes:
        if self._is_known and np.random.get_bit_generator() is self._bits:
            return self._words.raw + self._spare.raw
        return _Pickled(pickle.dumps(np.random.get_state(legacy=False)))

    def decode(self, snapshot: bytes) -> object:
        words = np.frombuffer(snapshot, np.uint32, 625)
        has_gauss, gauss = _SPARE.unpack_from(snapshot, _WORDS.size)
        state = {"key": words[:-1], "pos": int(words[-1])}
        return {"bit_generator": "MT19937", "state": state, "has_gauss": has_gauss, "gauss": gauss}


class _Python:
    def __init__(self) -> None:
        twin = random.Random(0)
        *key, position = twin.getstate()[1]
        self._generator: Any = getattr(random.getstate, "__self__", None)
        self._words = _view(self._generator, twin, _WORDS.pack(position, *key))

    def snapshot(self) -> bytes:
        if self._words is None:
            return _Pickled(pickle.dumps(random.getstate()))
        spare = self._generator.gauss_next
        return self._words.raw if spare is None else self._words.raw + _DOUBLE.pack(spare)

    def decode(self, snapshot: bytes) -> object:
        position, *key = _WORDS.unpack_from(snapshot)
        spare = snapshot[_WORDS.size :]
        return random.Random.VERSION, (*key, position), _DOUBLE.unpack(spare)[0] if spare else None


GLOBALS: dict[str, _Numpy | _Python] = {"numpy.random": _Numpy(), "random": _Python()}
SETTERS: dict[str, Any] = {"numpy.random": np.random.set_state, "random": random.setstate}


def state_of(name: str, snapshot: bytes) -> object:
    """The state, as the generator itself would have given it at the time of the snapshot."""
    return pickle.loads(snapshot) if type(snapshot) is _Pickled else GLOBALS[name].decode(snapshot)


@contextlib.contextmanager
def global_states_kept() -> Iterator[None]:
    """Puts the global generators back as they were."""
    snapshots = {name: generator.snapshot() for name, generator in GLOBALS.items()}
    try:
        yield
    finally:
        for name, snapshot in snapshots.items():
            SETTERS[name](state_of(name, snapshot))


class GlobalDraws:
    """Learns which global generators one env draws from, and says which snapshots replay needs."""

    def __init__(self) -> None:
        self.watched = list(GLOBALS)
        """Those whose state is known before every step: all at first, then those drawn from."""
        self._probation = _PROBATION_CALLS
        self._uncaptured_steps = 0
        self._drawn_in_step: set[str] = set()
        self._drawn: set[str] = set()
        self._latest: dict[str, bytes] = {}
        self._in_reset = False

    def before_reset(self, last_episode_steps: int) -> list[tuple[str, bytes]]:
        """The snapshots from which an episode can be replayed."""
        self._in_reset, names = True, self._drawn
        self._uncaptured_steps += last_episode_steps
        if self._probation or self._uncaptured_steps >= _SPARE_CAPTURE_STEPS:
            names, self._uncaptured_steps = set(GLOBALS), 0
        self._latest = {name: GLOBALS[name].snapshot() for name in sorted(names)}
        return list(self._latest.items())

    def moved(self) -> list[tuple[str, bytes]]:
        """The snapshots of the watched generators that have moved since they were last seen."""
        moved = []
        for name in self.watched:
            if (now := GLOBALS[name].snapshot()) != self._latest.get(name):
                self._latest[name] = now
                moved.append((name, now))
        return moved

    def after_call(self) -> None:
        """Note where the env itself has left them, which replay needs no snapshot to reach."""
        drawn = self.moved()
        if self._probation:
            self._drawn.update(name for name, _ in drawn)
            self._drawn_in_step.update(name for name, _ in drawn if not self._in_reset)
            self._probation, self._in_reset = self._probation - 1, False
            self.watched = self.watched if self._probation else sorted(self._drawn_in_step)
