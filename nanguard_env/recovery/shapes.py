"""Telling an env's malformed value from our own misreading of that env."""

from collections.abc import Hashable

import numpy as np

from ..faults import ABSENT, Fault, Inspection
from ..values import as_numbers


class KnownShapes:
    """The fields that have had their declared type and size. Any other may be our misreading.

    So a guard gives each agent's first observation and reward the careful look.
    A batch is left out: its rows show that for one another, and a malformed whole stops the run.
    """

    def __init__(self) -> None:
        self.seen: set[Hashable] = set()  # the agents whose observation has
        self.paid: set[Hashable] = set()  # and those whose reward has

    def misread(self, inspections: list[Inspection]) -> Fault | None:
        """Note one call. Returns the fault of a field that is malformed, and always has been."""
        fields = {"observation": self.seen, "reward": self.paid}
        for found in inspections:
            raw = found.raw
            for field, known in fields.items() if raw.sub_env is None and raw.error is None else ():
                if raw.agent in known or (value := getattr(raw, field)) is ABSENT:
                    continue
                malformed = (one for one in found.faults if one.kind == "malformed")
                fault = next((one for one in malformed if one.field.startswith(field)), None)
                if fault is None:
                    known.add(raw.agent)
                elif not _is_lone_nan(value):
                    return fault
        return None


def _is_lone_nan(value: object) -> bool:
    """An env may well return that in place of a whole array."""
    array = as_numbers(value)
    return array is not None and array.size == 1 and bool(np.isnan(array).all())
