"""How large a field's values have been, from which an outlier is told."""

import math
from collections.abc import Callable

import numpy as np

JUMP, FLOOR = 1000, 1e4  # an outlier is over JUMP times the largest so far, and over FLOOR
COARSE_FLOOR = 2.0**17  # the first limit above 2 that a float64's top byte can screen for
WARM_UP = 200
MAX_DECLARED = 1e9  # a bound from here on only stands for infinity


class Scale:
    """All the state that a check has. The checks of a batch and of its rows share one.

    It learns only from values that fail a screen, so it tells each screen a limit that follows the
    largest so far. Healthy steps then pay nothing.
    """

    def __init__(self, is_reward: bool, dtype: np.dtype) -> None:
        self._is_reward, self._largest, self._looks = is_reward, 0.0, 0
        self.first = 0.0  # the size of its first values that were not 0
        self._coarse_floor = COARSE_FLOOR if dtype == np.float64 and not is_reward else 0.0
        self._screens: list[tuple[int, Callable[[float], None]]] = []

    def steer(self, size: int, set_limit: Callable[[float], None]) -> None:
        """Keep telling the screen for `size` elements what it may let through."""
        self._screens.append((size, set_limit))
        set_limit(self._screen_limit(size))

    def limits(self) -> tuple[float, float]:
        """The range outside which a value is an outlier."""
        limit = self._limit() if self._looks >= WARM_UP else math.inf
        may_be_first_prize = self._is_reward and not self._largest
        return -limit, math.inf if may_be_first_prize else limit

    def learn(self, healthy: np.ndarray | float) -> None:
        """Take in values that are no outliers."""
        largest = max(self._largest, float(np.abs(healthy).max(initial=0)))
        has_grown, self._largest, self._looks = largest > self._largest, largest, self._looks + 1
        self.first = self.first or largest
        if self._looks == WARM_UP or (self._looks > WARM_UP and has_grown):
            for size, set_limit in self._screens:
                set_limit(self._screen_limit(size))

    def admits(self, largest: float) -> bool:
        """Whether values of up to this size are surely no outliers. If so, it learns from them."""
        if is_usual := largest <= -self.limits()[0]:
            self.learn(largest)
        return is_usual

    def known_size(self) -> float:
        """The size up to which it has nothing to learn."""
        return self._largest if self._looks >= WARM_UP else -1.0

    def _limit(self) -> float:
        return max(FLOOR, self._coarse_floor, JUMP * self._largest)

    def _screen_limit(self, size: int) -> float:
        if self._looks < WARM_UP:
            return -1.0
        if self._is_reward and not self._largest:
            return 0.0
        # The screen bounds a norm, so a value this much larger may pass, and not be learnt.
        room_for_norm = min(2 * math.sqrt(size), JUMP)
        return max(self._coarse_floor, max(FLOOR / JUMP, self._largest) * room_for_norm)


Scales = dict[str, Scale]  # by field


def has_blown_up(scales: Scales, field: str, size: float) -> bool:
    """Whether that size is far beyond what the field began with. No advice may rest on it."""
    first = scales[field].first if field in scales else 0.0
    return size > max(FLOOR, JUMP * first)
