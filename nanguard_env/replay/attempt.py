"""One run through a recording, and how closely the env kept to it."""

import dataclasses
from typing import Any

import numpy as np

from ..capture.attributes import Path, Snapshot
from ..faults import Fault
from ..incidents import Incident, Recording, replay_data
from ..origin.python.numbers import as_floats, numbers_in
from ..stack import innermost
from ..values import pack
from .player import Plan, Played, Player, same_fault
from .rebuild.recipes import is_recorded_class

RELATIVE, ABSOLUTE = 1e-4, 1e-5
"""How far a fix may move a healthy value."""


@dataclasses.dataclass
class Attempt:
    """What came of one plan."""

    plan: Plan
    doubt: str
    again: Fault | None = None  # the recorded fault
    other: Fault | None = None  # the first of the last episode
    mismatch: int | None = None  # the first step that was not the same bit for bit
    strayed: int | None = None  # the first that was beyond the tolerance
    drew_untracked: bool = False
    is_of_recorded_class: bool = False
    missed: list[Path] = dataclasses.field(default_factory=list)
    changed: set[str] = dataclasses.field(default_factory=set)  # the names that replay has set
    after_reset: Snapshot | None = None
    at_end: Snapshot = dataclasses.field(default_factory=dict)

    @property
    def reproduced(self) -> bool:
        return self.again is not None and self.mismatch is None

    @property
    def is_clean(self) -> bool:
        """Whether it kept to the recording, and had no fault."""
        return self.strayed is None and self.other is None


def attempt(player: Player, incident: Incident, recording: Recording, doubt: str) -> Attempt:
    """Play the player's plan."""
    made, recent = Attempt(player.plan, doubt), {step.step: step for step in incident.recent}
    kind, (recipe, _) = type(innermost(player.env)), replay_data(incident)
    made.is_of_recorded_class = is_recorded_class(kind, recipe)
    unchecked, checked = None, False
    for played in player.play(recording[player.plan.start :]):
        number, step = played.call[:2]
        made.drew_untracked |= played.drew_untracked
        if step is None:
            continue
        if step == 0 and recording.states:
            made.after_reset = player.restorer.snapshot()
        made.other = made.other or next(iter(played.faults), None)
        checked |= step in recent and number < len(recording) - 1
        if not played.matches:
            made.mismatch = step if made.mismatch is None else made.mismatch
            if step not in recent and unchecked is None:  # only its checksum was kept
                unchecked = step
            if made.strayed is None and not _is_near(player, played, recording, recent.get(step)):
                made.strayed = step
        if number == len(recording) - 1:
            is_same = player.raised_where_recorded(played)
            made.again = same_fault(incident.fault, played.faults) if is_same else None
        elif played.is_stuck:
            break
    if made.strayed is None and not checked:
        made.strayed = unchecked
    if recording.states:
        made.at_end = player.restorer.snapshot()
        made.missed, made.changed = player.restorer.missed, player.restorer.changed
    return made


def _is_near(player: Player, played: Played, recording: Recording, kept: Any) -> bool:
    recorded, seen = recording.digests[played.call.step or 0], played.digest
    if seen["ended"] != recorded["ended"] or not _are_near(seen["reward"], recorded["reward"]):
        return False
    if kept is None:
        return True
    observation, reward = player.latest()
    pays_alike = not played.call.step or _are_near(reward, kept.reward)
    return pays_alike and _are_near(observation, kept.observation)


def _are_near(one: object, other: object) -> bool:
    ones, others = ([as_floats(n) for _, n in numbers_in(value)] for value in (one, other))
    if not ones or [n.shape for n in ones] != [n.shape for n in others]:
        return pack(one) == pack(other)
    pairs = zip(ones, others, strict=True)
    return all(np.allclose(a, b, RELATIVE, ABSOLUTE, equal_nan=True) for a, b in pairs)
