"""The ways in which `check` chooses actions."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..faults import ABSENT, KEY, flat_mask
from ..spaces import children

_HOLDING = ("lowest action held", "highest action held", "one corner held", "one action held")
STRATEGIES = ("random actions", "corners", "zeros", *_HOLDING, "fast alternation", "many resets")


class Policy:
    """Plays one episode of `check` with one strategy, and never against a mask."""

    def __init__(self, strategy: str, rng: np.random.Generator) -> None:
        self._strategy, self._rng = strategy, rng
        self._lasting: dict[Any, np.ndarray] = {}

    def act(self, space: Space, observation: object, mask: object, key: tuple) -> Any:
        """`key` tells agents and fields apart. A mask in the observation is found there."""
        if (mask is None or mask is ABSENT) and isinstance(observation, dict):
            mask = observation.get(KEY)
        parts = children(space)
        if parts is not None:
            actions = {
                name: self.act(child, _part(observation, name), _part(mask, name), (*key, name))
                for name, child in parts
            }
            return actions if isinstance(space, spaces.Dict) else tuple(actions.values())
        if isinstance(space, spaces.Box):
            return self._in_box(space, key)
        if isinstance(space, spaces.Discrete):
            return space.start + self._choices(np.array([space.n]), mask, key)[0]
        if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary):
            sizes = np.broadcast_to(getattr(space, "nvec", 2), space.shape).ravel()
            chosen = self._choices(sizes, mask, key).reshape(space.shape)
            return (chosen + getattr(space, "start", 0)).astype(space.dtype)
        space = copy.deepcopy(space)
        space.seed(int(self._rng.integers(2**31)))
        return space.sample()

    def _levels(self, shape: tuple[int, ...], key: tuple) -> np.ndarray:
        """From 0 for the lowest action to 1 for the highest."""
        strategy = self._strategy
        if key in self._lasting:
            if strategy == "fast alternation":
                self._lasting[key] = 1 - self._lasting[key]
            return self._lasting[key]
        levels = np.asarray(self._rng.random(shape))
        if strategy in ("corners", "one corner held", "fast alternation"):
            levels = np.asarray(levels.round())
        elif strategy in ("zeros", "lowest action held", "highest action held"):
            levels = np.full(shape, float(strategy == "highest action held"))
        if strategy in _HOLDING or strategy == "fast alternation":
            self._lasting[key] = levels
        return levels

    def _in_box(self, box: spaces.Box, key: tuple) -> np.ndarray:
        levels = self._levels(box.shape, key)
        action = box.low * (1 - levels) + box.high * levels
        if self._strategy == "zeros":
            action = np.zeros(box.shape)
        action = action if box.low.dtype.kind == "f" else np.rint(action)
        return np.asarray(np.minimum(np.maximum(action, box.low), box.high), box.dtype)

    def _choices(self, sizes: np.ndarray, mask: object, key: tuple) -> np.ndarray:
        levels = self._levels(sizes.shape, key)
        flags = flat_mask(mask)
        if flags is None or flags.size != sizes.sum():
            return np.minimum(levels * sizes, sizes - 1).astype(np.int64)
        legal = [np.flatnonzero(part) for part in np.split(flags, np.cumsum(sizes)[:-1])]
        counts = np.array([len(one) for one in legal])
        picks = np.minimum(levels * counts, counts - 1).astype(np.int64)
        return np.array([one[at] if len(one) else 0 for one, at in zip(legal, picks, strict=True)])


def _part(value: object, key: Any) -> object:
    if isinstance(value, dict):
        return value.get(key)
    return dict(enumerate(value)).get(key) if isinstance(value, tuple | list) else None
