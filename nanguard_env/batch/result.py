"""One call of a batch, in the form that a layout and the guard share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..faults import ABSENT


@dataclasses.dataclass(slots=True)
class Changes:
    """What the guard has done to some rows, which a layout tells in its library's way."""

    notes: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    cut: list[int] = dataclasses.field(default_factory=list)  # those that it has truncated
    masks: dict[int, object] = dataclasses.field(default_factory=dict)  # for their infos
    infos: dict[int, dict] = dataclasses.field(default_factory=dict)  # of the resets that it made


@dataclasses.dataclass(slots=True)
class BatchResult:
    """What the batch returned from one call. The guard replaces the parts that it repairs."""

    observations: Any
    fresh: list[int]  # the rows whose observation is the first of an episode
    info_masks: object = ABSENT  # a mask for each row, or ABSENT for one that has none
    rewards: Any = None
    terminated: Any = None
    truncated: Any = None
    unsure: Sequence[int] = ()  # the rows with NaN for a flag
    # The last observation of each row that ended and was reset in the same call, or ABSENT.
    finals: dict[int, Any] = dataclasses.field(default_factory=dict)
    changes: Changes | None = None  # a healthy call has none

    def set_flags(self, rows: list[int], terminated: object, truncated: object) -> None:
        """The env's own arrays stay as they are."""
        if rows:
            self.terminated, self.truncated = np.array(self.terminated), np.array(self.truncated)
            self.terminated[rows], self.truncated[rows] = terminated, truncated

    def clip(self, clip: Callable[[Any], object]) -> None:
        """Clip the observations, and the last ones of rows that have ended."""
        self.observations = clip(self.observations)
        for row, final in self.finals.items():
            self.finals[row] = final if final is ABSENT else clip(final)


def ended_rows(terminated: object, truncated: object) -> list[int]:
    """The rows in which either is true, as NaN is."""
    return np.logical_or(np.asarray(terminated), np.asarray(truncated)).nonzero()[0].tolist()


def nan_rows(flags: object) -> list[int]:
    """The rows whose `terminated` or `truncated` is NaN."""
    flags = np.asarray(flags)
    return [] if flags.dtype.kind == "b" else (flags != flags).nonzero()[0].tolist()
