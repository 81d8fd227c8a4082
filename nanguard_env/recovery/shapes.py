"""Telling an env's malformed value from our own misreading of that env."""

from collections.abc import Hashable, Iterable

import numpy as np

from ..faults import ABSENT, Fault, Inspection
from ..values import as_numbers

_FIELDS = "observation", "reward"


class KnownShapes:
    """The fields that have had their declared type and size. Any other may be our misreading.

    A batch is left out: its rows show that for one another, and a malformed whole stops the run.
    """

    def __init__(self) -> None:
        self._known: set[tuple[Hashable, str]] = set()  # by agent and field

    def note(self, field: str, agents: Iterable[Hashable]) -> None:
        """The field has passed its screen for these agents."""
        self._known.update((agent, field) for agent in agents)

    def misread(self, inspections: list[Inspection]) -> Fault | None:
        """Note one call. Returns the fault of a field that is malformed, and always has been."""
        for found in inspections:
            raw = found.raw
            for field in _FIELDS if raw.sub_env is None and raw.error is None else ():
                if (raw.agent, field) in self._known or (value := getattr(raw, field)) is ABSENT:
                    continue
                malformed = (one for one in found.faults if one.kind == "malformed")
                fault = next((one for one in malformed if one.field.startswith(field)), None)
                if fault is None:
                    self._known.add((raw.agent, field))
                elif not _is_lone_nan(value):
                    return fault
        return None


def _is_lone_nan(value: object) -> bool:
    """An env may well return that in place of a whole array."""
    array = as_numbers(value)
    return array is not None and array.size == 1 and bool(np.isnan(array).all())
