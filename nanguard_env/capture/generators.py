"""The generators that an env holds: finding them, capturing their states, and restoring them."""

import contextlib
import itertools
import random
import sys
import types
import zlib
from typing import Any

import gymnasium as gym
import numpy as np

from ..libraries.gymnasium import GENERATOR
from ..stack import innermost, is_a, layers
from .global_generators import GLOBALS
from .recipe import significant_wrappers

# The search runs at a reset in training, so it is short and soon ends for good.
_SEARCHED_EPISODES, _SEARCHED_OBJECTS, _SEARCHED_ITEMS, _MAX_OWN = 3, 300, 16, 16
_PASSED_OVER = (type, types.ModuleType, types.FunctionType, random.SystemRandom)
_KINDS = (np.random.Generator, np.random.RandomState, random.Random)
_USUAL = f"env.{GENERATOR}"
ENTROPY = "entropy"
"""Among the states: the seeds that the system gave to generators made in a reset."""


class OwnGenerators:
    """Says which states of the env's own generators replay will need, by their dotted paths."""

    def __init__(self, env: object) -> None:
        self._roots = _roots(env)
        self._by_path: dict[str, object] = {}
        self._remakes = False
        self._episodes = 0

    def before_reset(self) -> dict[str, Any]:
        """The states of those that it holds now."""
        self._episodes += 1
        has_only_usual = len(self._by_path) == 1 and _USUAL in self._by_path
        if has_only_usual and self._episodes > _SEARCHED_EPISODES:
            generator = getattr(self._roots["env"], GENERATOR, None)
            if type(generator) is np.random.Generator:  # as most envs have it, and in half the time
                self._by_path[_USUAL] = generator
                return {_USUAL: generator.bit_generator.state}
        paths = _search(self._roots) if self._episodes <= _SEARCHED_EPISODES else self._by_path
        self._by_path, states = {}, {}
        for path in paths:
            self._by_path[path] = generator = _follow(self._roots, path)
            if is_generator(generator):
                states[path] = _state(generator)
        return states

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
        paths = _search(self._roots) if is_early else self._by_path
        # `np_random` goes last: once its state is restored, it may ask for no seed.
        for path in sorted(paths, key=lambda path: path.endswith(f".{GENERATOR}")):
            generator = _follow(self._roots, path)
            bits: Any = getattr(generator, "bit_generator", None)
            seeds = getattr(bits, "seed_seq", None)
            is_new = generator is not self._by_path.get(path)
            if not (is_new and isinstance(seeds, np.random.SeedSequence)):
                continue
            if path not in self._by_path:
                states[path] = type(bits)(seeds).state
            if isinstance(seeds.entropy, int) and seeds.entropy >> 64:  # no seed of the user's
                self._remakes |= path in self._by_path
                if seeds.entropy not in states.setdefault(ENTROPY, []):
                    states[ENTROPY].append(seeds.entropy)
        return states


def restore(env: object, states: dict[str, Any]) -> None:
    """Set the captured states. A generator that this env does not have is passed over."""
    for name, state in states.items():
        if name in GLOBALS:
            if state is not None:
                GLOBALS[name].set_state(state)
            continue
        holder_path, _, attribute = name.rpartition(".")
        holder = _follow(_roots(env), holder_path)
        generator = _follow(holder, attribute)
        is_lazy = attribute == GENERATOR and isinstance(holder, gym.Env | gym.Space)
        if is_lazy and generator is None:
            generator = vars(holder)[attribute] = np.random.default_rng()
        with contextlib.suppress(ValueError, TypeError):  # this env has another kind there
            _set_state(generator, state)


def is_generator(value: object) -> bool:
    """Whether it is a generator whose state can be kept."""
    return isinstance(value, _KINDS) or is_a(value, "torch", "Generator")


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    elif is_generator(generator):
        generator.set_state(sys.modules["torch"].from_numpy(state))


def _state(generator: Any) -> object:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.get_state().numpy()


def _roots(env: object) -> dict[str, Any]:
    wrappers = {f"wrapper{at}": wrapper for at, wrapper in enumerate(significant_wrappers(env))}
    return {"env": innermost(env), **wrappers}


def _follow(holder: object, path: str) -> Any:
    for name in path.split("."):
        holder = _np_random_of(holder) if name == "np_random" else _part(holder, name)
    return holder


def _part(holder: object, name: str) -> object:
    parts = _parts(holder)
    if not name.startswith("#"):
        return parts.get(name)
    keys = (key for key in itertools.islice(parts, _SEARCHED_OBJECTS) if isinstance(key, str))
    return next((parts[key] for key in keys if _alias(key) == name), None)


def _alias(key: str) -> str:
    """Tells a dict's keys apart, and is too short to give their text away."""
    return f"#{zlib.crc32(ascii(key).encode()) % 2**16}"


def _np_random_of(holder: Any) -> object:
    """An adapter's own property may lead to a generator deep inside its simulator."""
    own = getattr(type(holder), "np_random", None)
    if isinstance(own, property) and own is not gym.Env.np_random and holder is innermost(holder):
        with contextlib.suppress(Exception):  # there may be none before the first reset
            return holder.np_random
    return _parts(holder).get("np_random")


def _parts(holder: object) -> dict[Any, Any]:
    if isinstance(holder, (list, tuple)):
        return {str(at): item for at, item in enumerate(holder[:_SEARCHED_ITEMS])}
    return holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})


def _search(roots: dict[str, Any]) -> list[str]:
    """The dotted paths of the generators that the env and its wrappers hold, nearest first."""
    found, queue = [], list(roots.items())
    visited = {id(layer) for root in roots.values() for layer in layers(root)}
    if is_generator(own := _np_random_of(roots["env"])):
        found.append("env.np_random")
        visited.add(id(own))
    for prefix, holder in queue:
        for name, value in list(itertools.islice(_parts(holder).items(), _SEARCHED_OBJECTS)):
            if id(value) in visited or not isinstance(name, str) or isinstance(value, _PASSED_OVER):
                continue
            visited.add(id(value))
            is_key = isinstance(holder, dict) or not (name.isidentifier() or name.isdigit())
            name = _alias(name) if is_key else name
            if is_generator(value):
                found.append(f"{prefix}.{name}")
            elif len(queue) < _SEARCHED_OBJECTS and _parts(value):
                queue.append((f"{prefix}.{name}", value))
    return found[:_MAX_OWN]
