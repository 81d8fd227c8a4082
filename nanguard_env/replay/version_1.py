"""Replaying format 1, which has no snapshots: no change is seen, and nothing is put back."""

from collections.abc import Iterator

from ..capture.attributes import Address, Snapshot
from ..incidents import Recording
from ..libraries.gymnasium import GENERATOR
from ..stack import innermost
from .plans import LOST_EPISODES, Start
from .player import Plan
from .rebuild.sources import EnvSource
from .restore import Values


class NoComparison:
    """Stands in for `Comparison`."""

    changes: list[str] = []
    overruled: list[str] = []
    to_try: Values = {}
    may_be_changed = has_other_arguments = True
    account = (
        "This file does not hold the env's attributes, so that is so only if the run set none "
        "from outside."
    )

    def not_restored(self, at_end: Snapshot) -> list[Address]:
        return []


def starts(recording: Recording, source: EnvSource) -> Iterator[Start]:
    """The last reset is quickest. An env that is new only once goes from its birth first."""
    with source.looked_at() as env:
        has_drawn = vars(innermost(env)).get(GENERATOR) is not None
    doubt = "" if recording.from_birth else LOST_EPISODES
    if source.is_used or (source.is_one_object and has_drawn):
        doubt = "this env has been played before"
    found = [Start(Plan(0), doubt)]
    if recording.last_reset:
        found.append(Start(Plan(recording.last_reset), LOST_EPISODES))
    return reversed(found) if source.is_fresh_each_time else iter(found)
