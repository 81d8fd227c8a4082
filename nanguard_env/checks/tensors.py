from typing import Any

from ..spaces import Path
from .fields import FieldCheck, checks_by_path
from .numbers import NumbersCheck


class TensorScreen:
    """The screen for a batch's observations or actions, whose values stay on their device."""

    def __init__(self, check: FieldCheck) -> None:
        self._checks = checks_by_path(check)
        self._is_numeric = all(isinstance(one, NumbersCheck) for one in self._checks.values())
        self._shapes: list[tuple[Path, object]] | None = None  # the latest that fitted

    def fits(self, arrays: dict[Path, Any]) -> bool:
        """Whether these are its fields and no others, each of the right size."""
        shapes = [(path, array.shape) for path, array in arrays.items()]
        if shapes != self._shapes:
            if not (arrays and self._is_numeric and arrays.keys() == self._checks.keys()):
                return False
            if not all(self._checks[path].has_room_for(tuple(shape)) for path, shape in shapes):
                return False
            self._shapes = shapes
        return True

    def admits(self, arrays: dict[Path, Any], sizes: list[float]) -> bool:
        """Whether they are surely healthy, given the largest magnitude in each.

        An array that is no field, such as a row of the final observations, must suit every field.
        """
        for path, size in zip(arrays, sizes, strict=False):
            if path in self._checks:
                if not self._checks[path].admits(size):
                    return False
            elif not all(one.admits(size) for one in self._checks.values()):
                return False
        return True
