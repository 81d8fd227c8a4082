"""Telling actions in the env's own units from those of a policy that merely leaves [-1, 1]."""

import numpy as np
from gymnasium import spaces

from ..errors import warn
from ..values import quietly, unmasked, widen

SAMPLES, _PAUSE = 400, 10_000
_EDGE, _AT_EDGE = 0.05, 10  # the share of the range that is its edge, and the samples it takes
_RESCALED_TWICE = (
    "The policy seems to send {name} in the env's own units: the last {samples} values kept to the "
    "env's bounds, and went up to {largest:g} in size. The guard expects [-1, 1], so it clips them "
    "and rescales them again. A model or a VecNormalize that was saved without the guard does "
    "this. To keep it, pass normalize_actions=False. Otherwise have it take the guarded env's "
    "action_space."
)


class UnitsWatch:
    """Samples the actions for one Box, from the first that needed a careful look."""

    def __init__(self, name: str, box: spaces.Box) -> None:
        self._name, self._low, self._high = name, widen(box.low).ravel(), widen(box.high).ravel()
        self.samples: list[np.ndarray] = []
        # Actions for a Box within [-1, 1] look the same in either unit.
        self.is_needed = bool(((self._low < -1) | (self._high > 1)).any())
        self._pause = 0

    def see(self, action: object) -> None:
        """Of a batch, it takes the first row."""
        if self._pause > 0:
            self._pause -= 1
            return
        self.samples.append(widen(unmasked(action).ravel()[: self._low.size]))
        if len(self.samples) == SAMPLES:
            samples, self.samples = np.array(self.samples), []
            largest = np.abs(samples).max()
            self.is_needed, self._pause = not largest > 1, _PAUSE
            if _in_own_units(samples, self._low, self._high):
                warn(_RESCALED_TWICE.format(name=self._name, samples=SAMPLES, largest=largest))


@quietly
def _in_own_units(samples: np.ndarray, low: np.ndarray, high: np.ndarray) -> bool:
    """A Gaussian stays near [-1, 1], and thins out towards the env's bounds or crosses them."""
    margin = np.minimum(samples - low, high - samples) / np.maximum(high - low, 1e-30)
    if not (margin > -1e-6).all():
        return False
    at_edge = (margin < _EDGE).sum(axis=0)
    next_to_edge = (margin < 2 * _EDGE).sum(axis=0) - at_edge
    fills_range = (at_edge >= _AT_EDGE) & (at_edge >= next_to_edge / 2) & (low < high)
    leaves_unit = (np.abs(samples) > 1).sum(axis=0) >= _AT_EDGE
    is_constant = np.ptp(samples, axis=0) == 0
    stays_away = (np.abs(samples) > 2.5).mean(axis=0) >= 0.95
    return bool(((fills_range | is_constant) & leaves_unit | stays_away).any())
