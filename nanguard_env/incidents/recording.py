"""The calls that an env got, as replay needs them."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..values import Packed, Series, is_whole, unpack

DIGEST = np.dtype([("checksum", "<u4"), ("reward", "<f8"), ("ended", "u1")])
FAULTY = 2  # in a digest, in place of whether the step ended the episode
UNCHECKED = 0  # in a digest, in place of the checksum of a large observation


def is_same(digest: np.void, recorded: np.void) -> bool:
    """Whether a digest agrees, bit for bit, with all that the recorded one has."""
    start = DIGEST["checksum"].itemsize if recorded["checksum"] == UNCHECKED else 0
    return digest.tobytes()[start:] == recorded.tobytes()[start:]


class Call(NamedTuple):
    """One reset or step."""

    number: int
    step: int | None  # of the last episode; None before that one
    action: Packed
    marks: list[dict[str, Any]]  # what to do before it


@dataclasses.dataclass
class Recording:
    """A list of calls, of which the last is the faulty one. A slice of it yields those calls."""

    actions: Series  # one for each call
    marks: Series  # each {"call", "reset": None or {"seed", "options"}, "generators"}
    # A mark may also have "attributes": the layer, name and value of each one set from outside.
    # Or "keywords": the arguments of the call that only this env takes.
    digests: np.ndarray  # what each call of the last episode returned
    from_birth: bool  # whether the first call is the first that the env ever got
    tracked: list[str]  # the global generators whose state is known before every step
    options: dict[str, Any]  # of the guard that made it
    action_layers: list[str] | None  # the wrappers beneath its CheckFinite, if it had one
    states: dict[str, Any] | None = None  # the env's attributes, from `Checkpoints.states`
    conditions: dict[str, Any] | None = None  # what made float errors raise

    def __len__(self) -> int:
        return len(self.actions)

    def __getitem__(self, part: slice) -> Iterator[Call]:
        for number in range(len(self))[part]:
            marks = [unpack(self.marks[at]) for at in self.marks_by_call.get(number, ())]
            yield Call(number, self.step_of(number), self.actions[number], marks)

    @property
    def last_reset(self) -> int:
        """The number of the call that began the last episode."""
        return len(self) - len(self.digests)

    @property
    def is_whole(self) -> bool:
        """Whether a file could hold every action and reset option."""
        return all(map(is_whole, [*self.actions.forms, *self.marks.forms]))

    @functools.cached_property
    def marks_by_call(self) -> dict[int, list[int]]:
        """Where each call's marks are. Unpacked, all of them would take ten times the memory."""
        places: dict[int, list[int]] = {}
        for at, mark in enumerate(map(unpack, self.marks)):
            places.setdefault(mark["call"], []).append(at)
        return places

    def step_of(self, call: int) -> int | None:
        """The step of the last episode that a call is; None if it comes before that episode."""
        return call - self.last_reset if call >= self.last_reset else None
