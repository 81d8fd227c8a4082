"""What a batch's guard asks of its screen and its layout. Its third part is in restarts.py."""

from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np

from ..values import Packed
from .result import BatchResult

if TYPE_CHECKING:
    from .guard import BatchGuard

Mode = Literal["NextStep", "SameStep", "Disabled"]  # when the batch resets a row that has ended


class Layout(Protocol):
    """How one library's batches arrange what they return. It sees only NumPy arrays.

    It reads a call into a `BatchResult`, has the guard check that, and arranges what the guard
    has changed in the library's way.
    """

    @property
    def mode(self) -> Mode: ...

    def reset(self, returned: Any, rows: list[int], guard: "BatchGuard") -> Any:
        """What to hand on of the observations and infos, after these rows were reset."""

    def step(self, returned: Any, guard: "BatchGuard") -> Any:
        """What to hand on of a step."""


class Screen(Protocol):
    """The cheap test of one kind of array, which lets a healthy call pass with no row visited."""

    def fit(self, guard: "BatchGuard") -> None:
        """Prepare for the guard's spaces, at the start and whenever they change."""

    def to_device(self, array: np.ndarray) -> Any:
        """The array in the batch's library, and on its device."""

    def admit(self, actions: object, guard: "BatchGuard") -> tuple[Any, Packed]:
        """The actions for the env, and a copy of the policy's."""

    def reset(self, returned: Any, rows: list[int], guard: "BatchGuard") -> Any:
        """Take a reset to the guard's layout."""

    def step(self, returned: Any, guard: "BatchGuard") -> Any:
        """Take a step to the guard's layout, unless it is surely healthy."""

    def look(self, result: BatchResult, asked: object) -> tuple[Packed | None, Packed | None, Any]:
        """Copies of the observations and rewards, each None if in doubt, and other suspect rows."""
