"""The part of the tensor screen for one of a step's values."""

from collections.abc import Sequence
from operator import le
from typing import Any

from ...faults.fields import FieldCheck, checks_by_path
from ...faults.numbers import NumbersCheck
from ...spaces import Keys
from ...values.tensors import arrays_in
from .copies import Ring
from .reading import layout_of
from .spaces import has_rows


class FieldScreen:
    """The screen for a batch's observations, actions or rewards, which stay on their device."""

    def __init__(self, check: FieldCheck, size: int) -> None:
        self._checks, self._size = checks_by_path(check), size
        self._strays: list[Keys] = []  # arrays that are no field, and have no rows to check
        self._is_numeric = all(isinstance(one, NumbersCheck) for one in self._checks.values())
        self._layout: tuple[object, ...] | None = None  # the latest that fitted
        self.version = 0  # of that layout
        self._known: list[float] = []
        self.ring = Ring({})

    def arrays_of(self, value: object) -> dict[Keys, Any] | None:
        """Its arrays, if they are the fields and no others, each of the right size."""
        arrays = arrays_in(value)
        layout = *arrays, *map(layout_of, arrays.values())
        if layout != self._layout and not self._learn(arrays, layout):
            return None
        for path in self._strays:
            del arrays[path]
        return arrays

    def _learn(self, arrays: dict[Keys, Any], layout: tuple[object, ...]) -> bool:
        fields = {k: v for k, v in arrays.items() if k in self._checks or has_rows(v, self._size)}
        if not (fields and self._is_numeric and fields.keys() == self._checks.keys()):
            return False
        if not all(self._checks[k].has_room_for(tuple(v.shape)) for k, v in fields.items()):
            return False
        self._strays = [path for path in arrays if path not in fields]
        self._layout, self._known, self.ring = layout, [-1.0], Ring(fields)
        self.version += 1
        return True

    def admits(self, arrays: dict[Keys, Any], ends: Sequence[float]) -> bool:
        """Whether they are surely healthy. `ends` begins with the two extremes of each."""
        if all(map(le, map(abs, ends), self._known)):
            return True
        is_healthy = self.admits_any(arrays, ends)
        self._known = [self._checks[path].known_size() for path in arrays for _ in range(2)]
        return is_healthy

    def admits_any(self, arrays: dict[Keys, Any], ends: Sequence[float]) -> bool:
        """Whether final observations are healthy. An array that is no field must suit them all."""
        for path, low, high in zip(arrays, ends[::2], ends[1::2], strict=False):
            checks = [self._checks[path]] if path in self._checks else self._checks.values()
            if high != high or not all(one.admits(max(abs(low), abs(high))) for one in checks):
                return False
        return True
