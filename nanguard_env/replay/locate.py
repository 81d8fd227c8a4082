"""Finds where a bad value was first made, tracing as few steps as it can.

It traces the faulty step. If the value was there before that step, it replays once untraced to
see in which steps its holder's bad elements changed, and traces those too. A NaN written over a
NaN is no visible change, so a constant, which may be a placeholder, is only blamed once every step
since has been traced. The env's construction is step -1.
"""

import contextlib
import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..faults import Fault
from ..incidents import Call, Recording
from ..origin import Origin, unknown
from ..origin.python.holders import Holder
from ..origin.python.labels import UNTRACED
from ..origin.python.numbers import numbers_in
from ..origin.python.reading import origin_of, root_of, source_of, traced_fields
from ..origin.python.state import held_by, label_state
from ..origin.python.tracer import Tracer
from ..origin.source import Source, limit_for
from ..origin.untraced import beyond_tracing, of_exception
from ..stack import layers
from ..user_code import UserCode
from .player import Player, same_fault

CONSTRUCTION = -1
_MAX_HOLDERS = 6
_LAST_STEPS = 20  # before a read, traced in case one of them wrote a NaN over a NaN
_PATIENCE = 30.0  # seconds, for tracing every step in between
_TABLE_SIZE = 2000  # a holder this large whose bad elements are as at construction is data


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
        self._error: Exception | None = None
        self._source: Source | None = None
        self._is_large = fault.kind != "nan"  # so healthy steps must show which sizes are usual

    def locate(self) -> Origin:
        """The origin, which is unknown unless the trace has shown it."""
        fault = self._fault
        if fault.side == "policy":
            why = "The policy sent it, and the env never got it."
            return Origin("policy", why, step=fault.step)
        if origin := beyond_tracing(fault):
            return origin
        with self._player() as player:
            self._tracer = Tracer(UserCode(player.env), limit_for(fault))
        try:
            with self._tracer.instrumenter.listening(), self._player() as player:
                player.play_all(self._recording[self._calls.start :])
            source = self._follow()
        except Exception as error:  # the verdict of the replay stands all the same
            return unknown(f"Tracing failed with {error!r}.")
        if source is None:
            return unknown("The fault did not come again while it was being traced.")
        if fault.kind == "exception":
            return self._exception_origin()
        self._source = root_of(source)
        return origin_of(source, self._when, "before the first step")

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
            earlier, source = source, self._trace()
            if changes == {CONSTRUCTION} and source and root_of(source).kind == "unknown":
                return earlier  # it is data, wherever that came from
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
        learns = not tracer.routine and self._is_large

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
            for layer in layers(player.env):  # a script that is run again has new classes
                tracer.instrumenter.meet(layer)
            for traces, calls in itertools.groupby(self._recording[self._calls.start :], mode):
                if not traces:
                    player.play_all(calls)
                    continue
                run = list(calls)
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
                elif played and not played.faults:
                    for site, size in tracer.sizes.items():
                        tracer.routine[site] = max(size, tracer.routine.get(site, 0.0))
            if not (played and played.event and same_fault(self._fault, played.faults)):
                return None
            self._error, found = played.event.error, played.event.inspections
            raw = next(one.raw for one in found if same_fault(self._fault, one.faults))
            return source_of(self._fault, traced_fields(tracer.labels, raw)) or UNTRACED

    def _carry(self, env: object) -> dict[Holder, Any]:
        """The sources of the watched holders, which stand until the holders next change."""
        carried = {}
        for holder in self._watched:
            value = holder.read(env)
            sources = {at: self._tracer.labels.of(n).sources for at, n in numbers_in(value)}
            carried[holder] = self._pattern(value), sources
        return carried

    def _label_state(self, env: object, call: int, carried: dict[Holder, Any]) -> None:
        def earlier(holder: Holder, value: object) -> Any:
            pattern, sources = carried.get(holder, (None, {}))
            return sources if pattern is not None and pattern == self._pattern(value) else {}

        self._tracer.labels.clear()
        held = sorted(held_by(env, self._tracer), key=lambda pair: pair[0] not in self._watched)
        label_state(self._tracer, held, call, earlier)

    def _exception_origin(self) -> Origin:
        origin = of_exception(self._error, self._tracer.user_code, self._fault.step)
        operation, inputs = self._tracer.unfinished(origin.file or "", origin.line or 0)
        return dataclasses.replace(origin, operation=operation, inputs=inputs)

    def _when(self, call: int) -> tuple[int | None, str]:
        step = self._recording.step_of(call)
        if call == CONSTRUCTION:
            return step, "when the env was built"
        if step is None:
            return step, f"{self._recording.last_reset - call:,} steps before this episode began"
        return step, f"at step {step}" if step else "at reset"
