"""Where a batch's state grows. Its square, say, passes the limit long before it does."""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ..source import GROWN, Source


class _History(NamedTuple):
    """That of a large tensor."""

    call: int  # that last wrote it
    enlarged: Source | None  # the latest operation that made it larger than its input
    state: Source | None  # the same, of the earlier call's tensor that it was computed from

    def state_in(self, call: int) -> Source | None:
        """A tensor that an earlier call wrote is itself the state."""
        return self.state if call == self.call else self.enlarged


class Growth:
    """It follows the largest input of each large result."""

    def __init__(self) -> None:
        self.call = 0
        self._histories: Any = weakref.WeakKeyDictionary()  # by storage

    def note(
        self, inputs: list[tuple[float, Tensor]], size: float, output: Tensor, made: Callable
    ) -> None:
        """Each input comes with its size, and `made` gives the operation as a source."""
        largest, known = self._of_largest(inputs)
        enlarged = made() if size > largest * 1.001 else known.enlarged
        state = known.state_in(self.call)
        self._histories[output.untyped_storage()] = _History(self.call, enlarged, state)

    def state_behind(self, inputs: list[tuple[float, Tensor]]) -> Source | None:
        """Where the env's state grew, if these inputs of a result are large because of that."""
        largest, known = self._of_largest(inputs)
        if largest * min((size for size, _ in inputs), default=0) < 1:  # as with a divisor near 0
            return None
        return known.state_in(self.call)

    def _of_largest(self, inputs: list[tuple[float, Tensor]]) -> tuple[float, _History]:
        unknown = _History(-1, None, None)
        size, tensor = max(inputs, key=lambda pair: pair[0], default=(0.0, None))
        if tensor is None or size <= GROWN:
            return size, unknown
        return size, self._histories.get(tensor.untyped_storage(), unknown)
