"""A batch's screen is the cheap test that lets a healthy call pass with no row visited."""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..faults import ABSENT
from ..values import NONE, Packed
from .result import BatchResult

if TYPE_CHECKING:
    from .guard import BatchGuard


class NumpyScreen:
    """It takes each call straight to the layout, and looks at what that has read."""

    def fit(self, guard: "BatchGuard") -> None:
        """Prepare for the guard's spaces, at the start and whenever they change."""
        self._row, self._whole = guard.check, guard.whole

    def to_device(self, array: np.ndarray) -> Any:
        return array

    def admit(self, actions: object, guard: "BatchGuard") -> tuple[Any, Packed]:
        """The actions for the env, and a copy of the policy's."""
        sent = self._whole.action.screen(actions)
        if sent is None:
            actions, sent = guard.inspect_actions(actions)
        return self._whole.to_env(actions), sent

    def reset(self, returned: Any, rows: list[int], guard: "BatchGuard") -> Any:
        return guard.layout.reset(returned, rows, guard)

    def step(self, returned: Any, guard: "BatchGuard") -> Any:
        return guard.layout.step(returned, guard)

    def look(self, result: BatchResult, asked: object) -> tuple[Packed | None, Packed | None, Any]:
        """Copies of the observations and rewards, each None if in doubt, and other suspect rows.

        It applies `fill` to the result first.
        """
        row, whole = self._row, self._whole
        if whole.fills:
            self._apply_fill(result)
        paid = NONE if result.rewards is None else whole.reward.screen(result.rewards)
        if paid is None and whole.objectives and whole.has_vectors(result.rewards):
            paid = whole.objectives.screen(result.rewards)
        suspects = list(result.unsure)
        if row.masks.enabled:
            suspects += row.masks.suspects(result.observations, result.info_masks, asked)
        observed = whole.observation.screen(result.observations)
        for at, final in result.finals.items():
            if final is not ABSENT and row.observation.screen(final) is None:
                suspects.append(at)
        return observed, paid, suspects

    def _apply_fill(self, result: BatchResult) -> None:
        result.observations = self._whole.observation.fill(result.observations)
        if result.rewards is not None:
            result.rewards = self._whole.fill_reward(result.rewards)
        for at, final in result.finals.items():
            result.finals[at] = final if final is ABSENT else self._row.observation.fill(final)
