"""The guard works in NumPy. An env that works in tensors, and its trainer, still get tensors."""

import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from ..faults import ABSENT, Transition
from ..values.tensors import arrays_in, beside, is_tensor, is_torch, mapped, restored

PLAIN_TYPES = frozenset({np.ndarray, int, np.int64})  # of values that surely hold no tensor


class OwnTypes:
    """What one env's values have been made of."""

    def __init__(self) -> None:
        self._shown: dict[Hashable, Any] = {}  # by agent, empty tensors like its observation's
        self.has_sent_tensors = False

    def see(self, raw: Transition) -> None:
        """Note a healthy transition."""
        if raw.agent not in self._shown and raw.observation is not ABSENT:
            has_tensors = any(map(is_tensor, arrays_in(raw.observation).values()))
            self._shown[raw.agent] = mapped(_empty, raw.observation) if has_tensors else None

    def action(self, sent: object, for_env: object) -> object:
        """The action for the env, in tensors if the policy's was and the env can take those."""
        tensors = [one for one in arrays_in(sent).values() if is_tensor(one)]
        if not tensors:
            return for_env
        is_elsewhere = any(is_torch(one) and not one.is_cpu for one in tensors)
        if not is_elsewhere and self._model() is None:
            return for_env
        self.has_sent_tensors = True
        return restored(sent, None, for_env)

    def repaired(self, raw: Transition, repaired: Transition) -> Transition:
        """The repair, in the env's own types."""
        model = self._shown.get(raw.agent)
        if model is not None and repaired.observation is not ABSENT:
            repaired = repaired._replace(observation=restored(model, None, repaired.observation))
        if is_tensor(raw.reward):
            repaired = repaired._replace(reward=restored(raw.reward, None, repaired.reward))
        return repaired

    def as_tensors(self, action: object) -> object:
        """A recorded action, for an env that was sent tensors."""
        model = self._model()
        model = sys.modules["torch"].zeros(0) if model is None else model
        return mapped(lambda array: beside(model, array), action)

    def _model(self) -> Any:
        return next(filter(is_tensor, arrays_in(self._shown).values()), None)


def _empty(array: Any) -> Any:
    return beside(array, np.zeros(0), array.dtype) if is_tensor(array) else np.zeros(0)
