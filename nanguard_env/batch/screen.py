"""The screen for a batch of NumPy arrays."""

from typing import Any

import numpy as np

from ..faults import ABSENT
from ..values import NONE, Packed
from .guard import BatchGuard
from .result import BatchResult


class NumpyScreen:
    """A `Screen` that looks at a call once the layout has read it."""

    def fit(self, guard: BatchGuard) -> None:
        self._row, self._whole = guard.check, guard.whole

    def to_device(self, array: np.ndarray) -> Any:
        return array

    def admit(self, actions: object, guard: BatchGuard) -> tuple[Any, Packed]:
        sent = self._whole.action.screen(actions)
        if sent is None:
            actions, sent = guard.inspect_actions(actions)
        return self._whole.to_env(actions), sent

    def reset(self, returned: Any, rows: list[int], guard: BatchGuard) -> Any:
        return guard.layout.reset(returned, rows, guard)

    def step(self, returned: Any, guard: BatchGuard) -> Any:
        return guard.layout.step(returned, guard)

    def look(self, result: BatchResult, asked: object) -> tuple[Packed | None, Packed | None, Any]:
        row, whole = self._row, self._whole
        paid = NONE if result.rewards is None else whole.reward.screen(result.rewards)
        suspects = list(result.unsure)
        if row.masks.enabled:
            suspects += row.masks.suspects(result.observations, result.info_masks, asked)
        observed = whole.observation.screen(result.observations)
        for at, final in result.finals.items():
            if final is not ABSENT and row.observation.screen(final) is None:
                suspects.append(at)
        return observed, paid, suspects
