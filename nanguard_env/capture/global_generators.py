"""The global generators, of NumPy, Python and torch, which an env shares with all else.

Asking one for its state takes 10 to 40 µs, and reading the same from its memory 0.2. So a snapshot
is read from memory, and becomes a state only when an incident is written.
"""

import ctypes
import itertools
import pickle
import random
import struct
import sys
from typing import Any

import numpy as np

RawState = tuple[Any, Any, Any]
"""A Mersenne Twister's key, position and spare normal; or any pickled state, None and None."""

_KEY, _POSITION, _SPARE = struct.Struct("624I"), struct.Struct("i"), struct.Struct("id")
_PROBATION_CALLS = 100  # in which we learn whether the env draws from them, so others pay nothing
_SPARE_CAPTURE_STEPS = 1000  # they are still captured this often, for envs that draw rarely
_get_bit_generator = vars(np.random)["get_bit_generator"]  # NumPy's type stubs lack it


def _views(generator: object, twin: object, *known: bytes) -> list[Any]:
    """The memory in which `generator` holds what its twin is known to; nothing, if not found."""
    if sys.implementation.name != "cpython" or type(generator) is not type(twin):
        return []
    at = ctypes.string_at(id(twin), type(twin).__basicsize__).find(b"".join(known))
    starts = itertools.accumulate(map(len, known), initial=id(generator) + at)
    parts = zip(known, starts, strict=False) if at >= 0 else ()
    return [(ctypes.c_char * len(part)).from_address(start) for part, start in parts]


class _Numpy:
    set_state = staticmethod(np.random.set_state)

    def __init__(self) -> None:
        twin = np.random.RandomState(twin_bits := np.random.MT19937(0))
        twin.standard_normal()  # which makes two, and keeps one to spare
        _, key, position, *spare = twin.get_state()
        self._bits, self._key = _get_bit_generator(), bytearray()
        self._memory = _views(self._bits, twin_bits, _KEY.pack(*key), _POSITION.pack(position))
        self._memory += _views(getattr(self.set_state, "__self__", 0), twin, _SPARE.pack(*spare))

    def snapshot(self) -> RawState:
        if len(self._memory) < 3 or _get_bit_generator() is not self._bits:
            return pickle.dumps(np.random.get_state(legacy=False)), None, None
        key, position, spare = self._memory
        if self._key != key:  # it lasts for 624 words, so snapshots share it
            self._key = bytearray(key)
        return self._key, position.raw, spare.raw

    def state(self, key: bytes, position: bytes, spare: bytes) -> object:
        state = {"key": np.frombuffer(key, np.uint32), "pos": _POSITION.unpack(position)[0]}
        has_gauss, gauss = _SPARE.unpack(spare)
        return {"bit_generator": "MT19937", "state": state, "has_gauss": has_gauss, "gauss": gauss}


class _Python:
    set_state = staticmethod(random.setstate)

    def __init__(self) -> None:
        *key, position = (twin := random.Random(0)).getstate()[1]
        self._generator: Any = getattr(self.set_state, "__self__", None)
        self._memory = _views(self._generator, twin, _POSITION.pack(position), _KEY.pack(*key))
        self._key = bytearray()

    def snapshot(self) -> RawState:
        if not self._memory:
            return pickle.dumps(random.getstate()), None, None
        position, key = self._memory
        if self._key != key:
            self._key = bytearray(key)
        return self._key, position.raw, self._generator.gauss_next

    def state(self, key: bytes, position: bytes, spare: float | None) -> object:
        return random.Random.VERSION, _KEY.unpack(key) + _POSITION.unpack(position), spare


class _Torch:
    """Its CPU generator. We never import torch for an env that has not."""

    def set_state(self, state: np.ndarray) -> None:
        if torch := sys.modules.get("torch"):
            torch.set_rng_state(torch.from_numpy(state.copy()))

    def snapshot(self) -> RawState:
        get = getattr(sys.modules.get("torch"), "get_rng_state", None)
        return (get().numpy().tobytes(), b"", None) if get else (pickle.dumps(None), None, None)

    def state(self, key: bytes, position: bytes, spare: None) -> object:
        return np.frombuffer(key, np.uint8)


GLOBALS: dict[str, Any] = {"numpy.random": _Numpy(), "random": _Python(), "torch": _Torch()}


def state_of(name: str, key: bytes, position: bytes | None, spare: Any) -> object:
    """The state, as the generator itself would have given it at the time of the snapshot."""
    return pickle.loads(key) if position is None else GLOBALS[name].state(key, position, spare)


class GlobalDraws:
    """Learns which global generators one env draws from, and says which snapshots replay needs."""

    def __init__(self, with_torch: bool = False) -> None:
        # A policy draws from torch's at every step, and its state is 5 kB.
        self._names = [name for name in GLOBALS if with_torch or name != "torch"]
        self.watched = self._names
        """Those whose state is known before every step: all at first, then those drawn from."""
        self._probation = _PROBATION_CALLS
        self._uncaptured_steps = self._contested_calls = 0
        self._drawn_in_step: set[str] = set()
        self._drawn: set[str] = set()
        self._found_at: dict[str, RawState] = {}
        self._left_at: dict[str, RawState] = {}
        self._due, self._in_reset = self.watched, False

    def begin_episode(self, last_episode_steps: int) -> bool:
        """A reset comes next. Returns whether it needs any snapshot."""
        self._due, self._in_reset, self._left_at = sorted(self._drawn), True, {}
        self._uncaptured_steps += last_episode_steps
        if self._probation or self._uncaptured_steps >= _SPARE_CAPTURE_STEPS:
            self._due, self._uncaptured_steps = self._names, 0
        return bool(self._due)

    def before_call(self) -> list[tuple[str, RawState]]:
        """The snapshots of those that are not known to be where the env's last call left them."""
        moved = []
        for name in self._due:
            self._found_at[name] = now = GLOBALS[name].snapshot()
            if now != self._left_at.pop(name, None):
                moved.append((name, now))
        self._contested_calls = self._contested_calls + 1 if moved else 0
        return moved

    def after_call(self) -> int:
        """Note where the env has left them. Returns in how many calls that is next worth doing."""
        self._left_at = {name: GLOBALS[name].snapshot() for name in self.watched}
        if self._probation:
            drawn = {n for n in self._names if self._left_at[n] != self._found_at.get(n)}
            self._drawn |= drawn
            self._drawn_in_step |= set() if self._in_reset else drawn
            self._probation, self._in_reset = self._probation - 1, False
            self.watched = self.watched if self._probation else sorted(self._drawn_in_step)
        self._due = self.watched
        # It spares no snapshot while others draw before every step, so then we rarely look.
        return 0 if self._probation or self._contested_calls < 8 else -self._contested_calls % 32
