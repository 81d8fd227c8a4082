"""Finds where a bad value was first made, tracing as few steps as it can.

It traces the faulty step. If the value was there before that step, it replays once untraced to
see in which steps its holder's bad elements changed, and traces those too. A NaN written over a
NaN is no visible change, so a constant, which may be a placeholder, is only blamed once every step
since has been traced. The env's construction is step -1.
"""

import contextlib
import dataclasses
import itertools
import linecache
import math
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np

from ..faults import FLAGS, Fault
from ..incidents import Call, Recording
from ..options import magnitude_limit
from ..origin import Origin, OriginKind
from ..origin.python.holders import Holder, holders
from ..origin.python.labels import UNTRACED, filled_with
from ..origin.python.numbers import numbers_in
from ..origin.python.tracer import Tracer
from ..origin.source import Source
from ..recovery import FaultEvent
from ..spaces import leaves
from ..user_code import UserCode
from .player import Player, options_of, same_fault

CONSTRUCTION = -1
_MAX_HOLDERS = 6
_LAST_STEPS = 20  # before a read, traced in case one of them wrote a NaN over a NaN
_PATIENCE = 30.0  # seconds, for tracing every step in between
_MAX_NAMED_ELEMENTS = 20_000
_TABLE_SIZE = 2000  # a holder this large whose bad elements are as at construction is data
_TOO_LARGE = "magnitude", "outlier"
_NOT_A_NUMBER = {
    "simulator": "The simulator's state diverged inside its compiled step. Look at the actions "
    "and observations that led up to it (nanguard show), the time step, and the model.",
    "empty_mask": "No single operation makes an empty mask. If this state has no legal move, "
    "the env should end the episode on this step.",
    "malformed": "No arithmetic makes a missing or misshapen value. See what the env returns.",
}


class Locator:
    """Traces a fault that comes again when the recording is played from the call `start`."""

    def __init__(
        self, players: Callable[[], Player], recording: Recording, start: int, fault: Fault
    ) -> None:
        self._player, self._recording, self._fault = players, recording, fault
        self._calls = range(start, len(recording))
        self._traced: set[int] = {self._calls[-1]}
        self._watched: set[Holder] = set()
        self._tables: set[Holder] = set()
        self._tracer: Tracer
        self._user_code: UserCode
        self._error: Exception | None = None
        self._source: Source | None = None

    def locate(self) -> Origin:
        """The origin, which is unknown unless the trace has shown it."""
        fault = self._fault
        if fault.side == "policy":
            why = "The policy sent it, and the env never got it."
            return Origin("policy", why, step=fault.step)
        if fault.kind in _NOT_A_NUMBER and "complex" not in fault.detail:
            return _unknown(_NOT_A_NUMBER[fault.kind], fault.step)
        limit = magnitude_limit(options_of(self._recording), fault.field)
        with self._player() as player:
            self._user_code = UserCode(player.env)
        self._tracer = Tracer(self._user_code, limit if fault.kind in _TOO_LARGE else None)
        try:
            with self._tracer.instrumenter.listening(), self._player() as player:
                player.play_all(self._recording[self._calls.start :])
            source = self._follow()
        except Exception as error:  # the verdict of the replay stands all the same
            return _unknown(f"Tracing failed with {error!r}.", None)
        if source is None:
            return _unknown("The fault did not come again while it was being traced.", None)
        return self._exception_origin() if fault.kind == "exception" else self._origin(source)

    def debug(self) -> bool:
        """Open pdb in the frame that made the value. Returns whether there is one."""
        import pdb

        def interact(frame: FrameType) -> None:
            debugger = pdb.Pdb()
            debugger.reset()
            debugger.interaction(frame, None)

        if self._error is not None:
            pdb.post_mortem(self._error.__traceback__)
            return True
        moment = self._source and (self._source.made or self._source.read)
        if moment:
            self._tracer.breakpoint = moment, interact
            self._trace()
        return bool(moment)

    def _follow(self) -> Source | None:
        source = self._trace()
        for _ in range(_MAX_HOLDERS):
            stored = source and next((s for s in source.chain() if s.kind == "stored"), None)
            if stored is None or stored.holder is None or stored.holder in self._watched:
                break
            self._watched.add(stored.holder)
            until = stored.stored_before
            changes = self._changes(stored.holder, until)
            since = max(min(changes, default=0), self._calls.start, until - _LAST_STEPS)
            since = until if stored.holder in self._tables else since
            self._traced |= {*changes, *range(since, until)}
            source = self._trace()
        if source is None or source.kind != "constant" or source.made is None:
            return source
        between = set(range(max(source.made.call, self._calls.start), self._calls.stop))
        if between <= self._traced or source.holder in self._tables:
            return source
        self._traced |= between
        try:
            return self._trace(deadline=time.monotonic() + _PATIENCE)
        except TimeoutError:
            why = f"It was `{source.site.text}` at {source.site}, unless that was overwritten."
            return dataclasses.replace(source, kind="unknown", why=why)

    def _changes(self, holder: Holder, before: int) -> set[int]:
        """The calls that shaped the holder's bad elements, since it last had none."""
        earlier_calls = slice(self._calls.start, before)
        with self._player() as player:
            pattern = self._pattern(holder.read(player.env))
            if sum(size for _, size, _ in pattern) > _TABLE_SIZE:
                player.play_all(self._recording[earlier_calls])
                if self._pattern(holder.read(player.env)) == pattern:
                    self._tables.add(holder)
                    return {CONSTRUCTION}
        changes = {CONSTRUCTION} if pattern else set()
        with self._player() as player:
            for played in player.play(self._recording[earlier_calls]):
                earlier, pattern = pattern, self._pattern(holder.read(player.env))
                if not pattern:
                    changes.clear()
                elif pattern != earlier:
                    changes.add(played.call.number)
        return changes

    def _pattern(self, value: object) -> list[tuple[Any, int, bytes]]:
        badness = ((at, self._tracer.labels.badness_of(n)) for at, n in numbers_in(value))
        return [(at, bad.size, bad.tobytes()) for at, bad in badness if bad.any()]

    def _trace(self, deadline: float = math.inf) -> Source | None:
        """Replay, tracing the chosen calls. Returns the source of the faulty element."""
        tracer, carried, played = self._tracer, {}, None
        learns = self._fault.kind in _TOO_LARGE and not tracer.routine

        def mode(call: Call) -> str:
            if call.number in self._traced:
                return "trace"
            return "learn" if learns and call.step == 1 else ""

        with contextlib.ExitStack() as stack:
            if CONSTRUCTION in self._traced:
                tracer.labels.clear()
                with tracer.instrumenter.swapped(), tracer.tracing(CONSTRUCTION):
                    player = stack.enter_context(self._player())
                carried = self._carry(player.env)
            else:
                player = stack.enter_context(self._player())
            player.play_all([])  # which builds the guard, before anything is traced
            for traces, calls in itertools.groupby(self._recording[self._calls.start :], mode):
                if not traces:
                    player.play_all(calls)
                    continue
                tracer.learning_routine, run = traces == "learn", list(calls)
                self._label_state(player.env, run[0].number, carried)
                with tracer.instrumenter.swapped():
                    for call in run:
                        if time.monotonic() > deadline:
                            raise TimeoutError
                        tracer.labels.prune()
                        with tracer.tracing(call.number):
                            played = player.play_all([call])
                if traces == "trace":
                    carried = self._carry(player.env)
                elif played and played.faults:  # it was no healthy step to learn from
                    tracer.routine.clear()
                tracer.learning_routine = False
            if not (played and played.event and same_fault(self._fault, played.faults)):
                return None
            self._error = played.event.error
            return self._source_of_fault(played.event)

    def _carry(self, env: object) -> dict[Holder, Any]:
        """The sources of the watched holders, which stand until the holders next change."""
        carried = {}
        for holder in self._watched:
            value = holder.read(env)
            sources = {at: self._tracer.labels.of(n).sources for at, n in numbers_in(value)}
            carried[holder] = self._pattern(value), sources
        return carried

    def _label_state(self, env: object, call: int, carried: dict[Holder, Any]) -> None:
        labels, labelled = self._tracer.labels, set()
        labels.clear()
        code = self._tracer.instrumenter
        found = holders(env, self._user_code, code.files, code.names())
        for holder, value in sorted(found, key=lambda pair: pair[0] not in self._watched):
            pattern, earlier = carried.get(holder, (None, {}))
            still_holds = pattern is not None and pattern == self._pattern(value)
            for at, number in numbers_in(value):
                badness = labels.badness_of(number)
                if id(number) in labelled or not badness.any():
                    continue
                labelled.add(id(number))
                known = earlier.get(at) if still_holds else None
                stored = Source("stored", stored_before=call)
                sources = filled_with(dataclasses.replace(stored, holder=holder), badness.shape)
                for index in map(tuple, np.argwhere(badness)[:_MAX_NAMED_ELEMENTS].tolist()):
                    source = (known[index] if known is not None else None) or stored
                    if source.holder is None:
                        element = holder.element(number, at, index)
                        place: Any = {"holder": holder, "index": (*at, *index), "element": element}
                        source = dataclasses.replace(source, **place)
                    sources[index] = source
                labels.put(number, sources)

    def _source_of_fault(self, event: FaultEvent) -> Source:
        fault = self._fault
        raw = next(one.raw for one in event.inspections if same_fault(fault, one.faults))
        fields = {**dict(leaves(raw.observation, "observation")), "reward": raw.reward}
        fields |= {name: getattr(raw, name) for name in FLAGS}
        inside = [v for name, v in fields.items() if f"{name}.".startswith(f"{fault.field}.")]
        traced = [self._tracer.labels.of(number) for _, number in numbers_in(inside)]
        if not traced:
            return UNTRACED
        badness = np.concatenate([one.badness.ravel() for one in traced])
        sources = np.concatenate([one.every_source() for one in traced], axis=None)
        at = _flat_index(fault, inside, badness)
        return (sources[at] if at is not None else None) or UNTRACED

    def _origin(self, last: Source) -> Origin:
        # An infinity that was written down on purpose is not to blame for the NaN made from it.
        chain = [s for s in last.chain() if s is last or s.kind not in ("constant", "benign")]
        source = self._source = chain[-1]
        moment = source.made or source.read
        step = self._recording.step_of(moment.call) if moment else None
        place = source.element or getattr(source.holder, "name", "")
        then = ""
        if source is not last and last.made is not None:
            then = f" `{last.site.text}` on line {last.site.line} turned it into NaN."
        kept = f" It was kept in {place}." if place else ""
        kind: OriginKind
        if source.kind == "stored":
            kind, explanation = "data", f"{place} already held it before the first step.{then}"
            explanation += " This is the line that read it." if moment else ""
        elif source.kind == "data" and source.made is not None:
            loaded = f"`{source.site.text}` loaded it {self._when(source.made.call)}"
            kind, explanation = "data", f"It was in the data: {loaded}.{kept}{then}"
        elif source.made is None or source.kind == "unknown":
            unknown = _unknown(f"{source.why or UNTRACED.why}{kept}{then}", step)
            return dataclasses.replace(unknown, inputs=source.inputs, **_holder_of(source))
        else:
            kind = "operation" if source.kind == "operation" else "constant"
            verb = "gave" if kind == "operation" else "is the constant"
            made = f"`{source.site.text}` {verb} {source.value:g}"
            explanation = f"{made} {self._when(source.made.call)}.{kept}{then}"
        where = _holder_of(source)
        if moment is not None:
            site = moment.site
            where.update(file=site.file, line=site.line, source=site.source, operation=site.text)
        return Origin(kind, explanation, step=step, inputs=source.inputs, **where)

    def _exception_origin(self) -> Origin:
        error, step = self._error, self._fault.step
        frames = traceback.extract_tb(error.__traceback__ if error else None)
        own = [frame for frame in frames if frame.filename in self._user_code and frame.lineno]
        if not own:
            return _unknown("The exception did not pass through your code.", step)
        file, line = own[-1].filename, own[-1].lineno or 0
        operation, inputs = self._tracer.unfinished(file, line)
        explanation = f"{type(error).__name__} was raised here {self._when(self._calls[-1])}."
        source = linecache.getline(file, line).strip()
        return Origin("exception", explanation, file, line, source, operation, step, inputs)

    def _when(self, call: int) -> str:
        step = self._recording.step_of(call)
        if call == CONSTRUCTION:
            return "when the env was built"
        if step is None:
            return f"{self._recording.last_reset - call:,} steps before this episode began"
        return f"at step {step}" if step else "at reset"


def _holder_of(source: Source) -> dict[str, Any]:
    return {"attribute": source.holder.name, "index": source.index} if source.holder else {}


def _flat_index(fault: Fault, inside: list[Any], badness: np.ndarray) -> int | None:
    """Where the faulty element is among all the numbers of its field."""
    try:
        whole = np.asarray(inside[0] if len(inside) == 1 else inside)
        return int(np.ravel_multi_index(fault.index or (0,), whole.shape or (1,)))
    except ValueError:  # the field is ragged, or not in the shape of its space
        bad = np.flatnonzero(badness)
        return int(bad[0]) if len(bad) == 1 else None


def _unknown(why: str, step: int | None) -> Origin:
    return Origin("unknown", f"Cannot tell which line made it. {why}", step=step)
