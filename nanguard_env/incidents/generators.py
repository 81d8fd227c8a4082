"""The random generators that an env draws from: capturing their states, and restoring them."""

import contextlib
import ctypes
import itertools
import pickle
import random
import types
from collections.abc import Iterable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from .recipe import layers, significant_wrappers

_PROBATION_CALLS = 100  # in which we learn whether the env draws from the global generators
_SPARE_CAPTURE_STEPS = 1000  # they are still captured this often, for envs that draw rarely
_SEARCHED_EPISODES, _SEARCHED_OBJECTS, _SEARCHED_ITEMS, _MAX_OWN = 3, 300, 16, 16
_PASSED_OVER = (type, types.ModuleType, types.FunctionType, random.SystemRandom)
_OWN_KINDS = (np.random.Generator, np.random.RandomState, random.Random)
_MT19937_BYTES = 625 * 4
ENTROPY = "entropy"
"""Among the states: the seeds that the system gave to generators made in a reset."""


class _Shared:
    """A global generator, which the trainer and other envs draw from too."""

    def __init__(self, generator: Any) -> None:
        self.generator = generator
        self.left_by: int | None = None
        self.left_at: Any = None

    def position(self) -> Any:
        """Changes whenever the generator advances. For NumPy, 100 times cheaper than its state."""
        if self.generator is np.random:
            bits = np.random.get_bit_generator()
            if type(bits) is np.random.MT19937:
                return ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
            return pickle.dumps(bits.state)
        return random.getstate()


_SHARED = {"numpy.random": _Shared(np.random), "random": _Shared(random)}
SHARED_NAMES = tuple(_SHARED)


class Generators:
    """Says which states replay will need before each call of one env."""

    def __init__(self, env: Any) -> None:
        self._roots = _roots(env)
        self._own: list[str] = []
        self._held: dict[str, Any] = {}
        self._remakes = False
        self._episodes = self._calls = 0
        self._uncaptured_steps = _SPARE_CAPTURE_STEPS
        self._drawn_in_reset: set[str] = set()
        self._drawn_in_step: set[str] = set()
        self._before: dict[str, bytes] = {}
        self._after: dict[str, bytes] = {}
        self.watching = True
        """Whether `before_step` and `after_call` have anything to do."""

    def before_reset(self, last_episode_steps: int) -> dict[str, Any]:
        self._episodes += 1
        if self._episodes <= _SEARCHED_EPISODES:
            self._own = _search(self._roots)
        self._uncaptured_steps += last_episode_steps
        states = {}
        for path in self._own:
            generator = self._held[path] = _follow(self._roots, path)
            if isinstance(generator, _OWN_KINDS):
                states[path] = _state(generator)
        names: Any = self._drawn_in_reset | self._drawn_in_step
        if self._calls < _PROBATION_CALLS or self._uncaptured_steps >= _SPARE_CAPTURE_STEPS:
            names, self._uncaptured_steps = _SHARED, 0
        for name in names:
            states[name] = _state(_SHARED[name].generator)
        if self._calls < _PROBATION_CALLS:
            self._before = _pickled_shared_states()
        return states

    def before_step(self) -> dict[str, Any]:
        """The global generators that someone else has moved since the env's last call."""
        if self._calls < _PROBATION_CALLS:
            self._before = _pickled_shared_states()
            moved = [name for name in _SHARED if self._before[name] != self._after.get(name)]
        else:
            # Another env may have taken NumPy's spare normal, which does not move its position.
            moved = [
                name
                for name in self._drawn_in_step
                if _SHARED[name].left_by != id(self)
                or _SHARED[name].left_at != _SHARED[name].position()
            ]
        return {name: _state(_SHARED[name].generator) for name in moved}

    def after_call(self, was_reset: bool) -> None:
        if self._calls < _PROBATION_CALLS:
            self._calls += 1
            self._after = _pickled_shared_states()
            drawn = {name for name in _SHARED if self._after[name] != self._before.get(name)}
            (self._drawn_in_reset if was_reset else self._drawn_in_step).update(drawn)
            self.watching = self._calls < _PROBATION_CALLS or bool(self._drawn_in_step)
        for name in self._drawn_in_step:
            _SHARED[name].left_by, _SHARED[name].left_at = id(self), _SHARED[name].position()

    def tracked(self) -> list[str]:
        return list(_SHARED) if self._calls < _PROBATION_CALLS else sorted(self._drawn_in_step)

    def newborn(self) -> dict[str, Any]:
        """How the generators that were made during this episode began.

        Gymnasium makes `np_random` when it is first read. Reading it ahead of an unseeded reset
        would change some envs, so we work back from its seed afterwards. Other envs call
        `default_rng(seed)` in every reset, which without a seed takes one from the system.
        """
        is_early = 0 < self._episodes <= _SEARCHED_EPISODES
        if not (is_early or self._remakes):
            return {}
        states: dict[str, Any] = {}
        paths = _search(self._roots) if is_early else self._own
        # `np_random` goes last: once its state is restored, it may ask for no seed.
        for path in sorted(paths, key=lambda path: path.endswith("._np_random")):
            generator = _follow(self._roots, path)
            bits: Any = getattr(generator, "bit_generator", None)
            seeds = getattr(bits, "seed_seq", None)
            if generator is self._held.get(path) or not isinstance(seeds, np.random.SeedSequence):
                continue
            if path not in self._own:
                states[path] = type(bits)(seeds).state
            if isinstance(seeds.entropy, int) and seeds.entropy >> 64:  # no seed of the user's
                self._remakes |= path in self._own
                if seeds.entropy not in states.setdefault(ENTROPY, []):
                    states[ENTROPY].append(seeds.entropy)
        return states


def restore(env: Any, states: dict[str, Any]) -> None:
    """Set the captured states. A generator that this env does not have is passed over."""
    for name, state in states.items():
        if name in _SHARED:
            _set_state(_SHARED[name].generator, state)
            continue
        holder_path, _, attribute = name.rpartition(".")
        holder = _follow(_roots(env), holder_path)
        if attribute == "_np_random" and isinstance(holder, gym.Env | gym.Space):
            generator = holder.np_random  # made now, if it was not there
        else:
            generator = _follow(holder, attribute)
        if isinstance(generator, _OWN_KINDS):
            _set_state(generator, state)


@contextlib.contextmanager
def seeded_with(entropy: list[int]) -> Iterator[None]:
    """While this lasts, the NumPy generators that are made with no seed get these in turn."""
    module: Any = np.random.bit_generator
    left, from_system = list(entropy), module.randbits
    module.randbits = lambda bits: left.pop(0) if left else from_system(bits)
    try:
        yield
    finally:
        module.randbits = from_system


def positions(names: Iterable[str]) -> list[Any]:
    """Changes when any of these global generators advances."""
    return [_SHARED[name].position() for name in names]


@contextlib.contextmanager
def global_states_kept() -> Iterator[None]:
    states = {name: _state(shared.generator) for name, shared in _SHARED.items()}
    try:
        yield
    finally:
        restore(None, states)


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    return generator.get_state(legacy=False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif generator is random or isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _pickled_shared_states() -> dict[str, bytes]:
    return {name: pickle.dumps(_state(shared.generator)) for name, shared in _SHARED.items()}


def _roots(env: Any) -> dict[str, Any]:
    wrappers = {f"wrapper{at}": wrapper for at, wrapper in enumerate(significant_wrappers(env))}
    return {"env": list(layers(env))[-1], **wrappers}


def _follow(holder: Any, path: str) -> Any:
    for name in path.split("."):
        holder = _parts(holder).get(name)
    return holder


def _parts(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, (list, tuple)):
        return {str(at): item for at, item in enumerate(holder[:_SEARCHED_ITEMS])}
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _search(roots: dict[str, Any]) -> list[str]:
    """The dotted paths of the generators that the env and its wrappers hold, nearest first."""
    found, queue = [], list(roots.items())
    seen = {id(layer) for root in roots.values() for layer in layers(root)}
    for prefix, holder in queue:
        for name, value in itertools.islice(list(_parts(holder).items()), _SEARCHED_OBJECTS):
            if id(value) in seen or not isinstance(name, str) or isinstance(value, _PASSED_OVER):
                continue
            seen.add(id(value))
            if isinstance(value, _OWN_KINDS):
                found.append(f"{prefix}.{name}")
            elif len(queue) < _SEARCHED_OBJECTS and _parts(value):
                queue.append((f"{prefix}.{name}", value))
    return found[:_MAX_OWN]
