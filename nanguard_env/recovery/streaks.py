"""Telling a spike from a field's new scale."""

from collections.abc import Hashable

from ..faults import Inspection, size_and_limit

NEW_SCALE_AFTER = 3  # steps in a row


class OutlierStreaks:
    """Outliers that are handed on step after step are no spike, but the field's new scale."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Hashable, str], tuple[int, int]] = {}  # the step, and the streak

    def goes_on(self, found: Inspection) -> bool:
        """Note a transition's outliers. Returns whether one follows another like it."""
        longest = 0
        for fault in found.outliers:
            key = found.raw.owner, fault.field
            step, streak = self._latest.get(key, (0, 0))
            streak = streak + 1 if fault.step == step + 1 else 1
            self._latest[key], longest = (fault.step, streak), max(longest, streak)
            if streak >= NEW_SCALE_AFTER:
                found.check.scales[fault.field].learn(size_and_limit(fault)[0])
        return longest > 1
