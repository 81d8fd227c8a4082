"""The places that a replay can start from, and what it must set on the way."""

import dataclasses
from collections.abc import Iterator

from ..capture.attributes import CUT_SHORT, Path, Snapshot
from ..incidents import PRIVATE, Recording
from .attempt import Attempt
from .comparison import Comparison
from .player import Plan
from .restore import Values, differ, is_held
from .states import States, differing, is_finite, spelled

LOST_EPISODES = "the episodes before it were too old to be kept"
_MAX_TRIES, _MAX_TRIED_CALLS = 100, 50_000


@dataclasses.dataclass
class Start:
    """A plan, and what keeps it from being sure to reach the state that failed."""

    plan: Plan
    doubt: str = ""
    has_bad_values: bool = False


def starts(recording: Recording, states: States, comparison: Comparison) -> Iterator[Start]:
    """The last reset is quickest. A changed env goes from its birth first, as a fix may act early.

    A value that is bad already is put back last of all, since that hides where it was made.
    """
    last, adopted = recording.last_reset, comparison.adopted
    glanced: Values = {p: e for p, e in states.last_reset.items() if p in states.changing}
    settings = {p: e for p, e in glanced.items() if not states.is_written(p)}
    on_the_way = settings if comparison.changes else glanced
    checkpoint = adopted | states.since_birth(states.checkpoint)

    def start(call: int, values: Values, doubt: str) -> Start:
        at_last_reset = (values if call == last else {}) | on_the_way
        return Start(Plan(call, {call: values, last: at_last_reset}), doubt)

    found = [Start(Plan(last, {last: checkpoint | glanced}), LOST_EPISODES)]
    if states.checkpoint_call is not None:
        changed = [*states.changing, *states.changing_text, *comparison.unsettled]
        doubt = _doubt(states.checkpoint, changed)
        found.append(start(states.checkpoint_call, checkpoint, doubt))
    if recording.from_birth:
        doubt = _doubt(states.birth, comparison.unsettled) if comparison.unsettled else ""
        if not last:  # the last reset is the birth
            del found[0]
        found.append(start(0, adopted, doubt))
    elif len(found) == 1 and last:
        found.append(start(0, adopted, LOST_EPISODES))
    found = found[::-1] if comparison.changes else found
    healthy = [dataclasses.replace(one, plan=_healthy(one.plan)) for one in found]
    yield from healthy
    for one, other in zip(found, healthy, strict=True):
        if _size(one) > _size(other):
            yield dataclasses.replace(one, has_bad_values=True)


def with_outside_changes(
    start: Start, made: Attempt, recording: Recording, states: States
) -> Iterator[Plan]:
    """The plan again, with what the run must have set within the episode, at each likely step.

    That is what the episode left alone in the replay, and yet had another value at the fault.
    """
    if made.after_reset is None or not states.end:
        return
    after_reset, at_end = made.after_reset, made.at_end
    values = {
        path: entry
        for path in differing(at_end, states.end)
        if path in states.changing and not states.is_written(path)
        if not differ(after_reset.get(path), at_end.get(path))
        if is_held(entry := states.end.get(path)) and (start.has_bad_values or is_finite(entry))
    }
    latest = len(recording.digests) - 1 if made.mismatch is None else made.mismatch
    steps = list(dict.fromkeys([latest, 0, *range(latest, 0, -1)])) if values else []
    affordable = max(_MAX_TRIED_CALLS // (len(recording) - start.plan.start), 2)
    for step in steps[: min(affordable, _MAX_TRIES)]:
        call, known = recording.last_reset + step, start.plan.values
        yield Plan(start.plan.start, known | {call: known.get(call, {}) | values})


def _doubt(snapshot: Snapshot, changed: list[Path]) -> str:
    """State that the file does not hold, at a start where the env was not new."""
    if large := [p for p in changed if p in snapshot and snapshot[p].kind == "large"]:
        return f"the file has only a checksum of {spelled(min(large, key=str))}"
    if text := [p for p in changed if p in snapshot and snapshot[p].kind == PRIVATE]:
        return f"the file lacks the text of {spelled(text[0])}"
    if CUT_SHORT in snapshot:
        return "the env has more attributes than max_history_mb has room for"
    if opaque := [path for path, entry in snapshot.items() if entry.kind == "opaque"]:
        return f"{spelled(opaque[0])} may hold state that a file cannot"
    return ""


def _healthy(plan: Plan) -> Plan:
    values = {
        call: {path: entry for path, entry in some.items() if is_finite(entry)}
        for call, some in plan.values.items()
    }
    return Plan(plan.start, values)


def _size(start: Start) -> int:
    return sum(map(len, start.plan.values.values()))
