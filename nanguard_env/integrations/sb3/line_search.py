"""TRPO writes its actor's weights itself, so no optimizer's step can be skipped for them."""

from typing import Any

from torch import Tensor

from ...death.verdict import look
from ...learner.guard import LearnerGuard


class LineSearch:
    """Keeps the weights from before each such update. For any other model it does nothing."""

    def __init__(self, model: Any, guard: LearnerGuard) -> None:
        self._policy, self._guard = model.policy, guard
        self._is_needed = hasattr(model, "line_search_max_iter")
        self._before: dict[Tensor, Tensor] = {}

    def before_update(self) -> None:
        if self._is_needed:
            self._before = {one: one.detach().clone() for one in self._policy.parameters()}

    def after_update(self) -> None:
        if self._before:
            self._before = {}
            self._guard.saw_write(None)

    def undo(self, error: BaseException) -> bool:
        """Put the weights back, if the update has died of spoiling them. Returns whether it did."""
        before, self._before = self._before, {}
        if _are_finite(before.keys()) or not _are_finite(before.values()):
            return False
        if (death := look(error, [self._policy])) is None:
            return False
        for parameter, weights in before.items():
            parameter.data = weights
        self._guard.saw_write(death)
        return True


def _are_finite(tensors: Any) -> bool:
    return all(one.isfinite().all() for one in tensors)
