"""One layout for each way in which a library arranges what a batch returns."""

from typing import TYPE_CHECKING, Any, Protocol

from ..result import Mode

if TYPE_CHECKING:
    from ..guard import BatchGuard


class Layout(Protocol):
    """It reads a call into a `BatchResult` for the guard to check, and writes the repairs back."""

    mode: Mode

    def reset(self, returned: Any, rows: list[int], guard: "BatchGuard") -> Any:
        """What to hand on of the observations and infos, after these rows were reset."""

    def step(self, returned: Any, guard: "BatchGuard") -> Any:
        """What to hand on of a step."""
