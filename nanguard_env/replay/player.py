"""Playing recorded calls on a fresh env."""

import contextlib
import dataclasses
import functools
import linecache
import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

from ..capture import GLOBALS, generators, raised_at
from ..capture.checkpoints import SHARE
from ..compose import compose
from ..core.agents import STATE
from ..core.guard import guard_of
from ..faults import Fault, Transition, size_and_limit
from ..incidents import FAULTY, Call, Recording, is_same, without_message
from ..libraries.numpy import seeded_with
from ..options import CHECK_OPTIONS, Options, with_limits
from ..recovery import FaultEvent
from ..stack import is_a
from ..values import Unstored
from ..wrappers import CheckFinite, ClampAction, NormalizeAction
from .isolation import Strictness
from .rebuild.recipes import CannotRebuild
from .rebuild.sources import EnvSource
from .restore import Restorer, Values
from .shield import stop_if_denied

Progress = Callable[[str, int, int], None]
"""Takes what is being done, how much of it has been, and how much there is."""

# Addresses, times, measurements and process ids, which are never the same twice.
_FLEETING = re.compile(r"0x[0-9a-fA-F]+|\d+(:\d\d)+|\d*\.\d+(e[-+]?\d+)?|\d{7,}")


@dataclasses.dataclass
class Plan:
    """The call to start from, and the attributes to set before certain calls."""

    start: int
    values: dict[int, Values] = dataclasses.field(default_factory=dict)


class Played(NamedTuple):
    """What came of one call. Before the last episode there is nothing to compare it with."""

    call: Call
    event: FaultEvent | None
    matches: bool = True
    is_stuck: bool = False  # the env has ended or raised, where the recording goes on
    drew_untracked: bool = False  # from a global generator whose state was not recorded
    digest: Any = None

    @property
    def faults(self) -> list[Fault]:
        return self.event.faults if self.event else []


class Player:
    """A fresh env, under a guard like the recorded one that tells only us of its faults.

    `observer` is the agent of the recorded fault, which may have had it between two steps.
    """

    def __init__(
        self,
        source: EnvSource,
        recording: Recording,
        observer: Hashable = None,
        plan: Plan | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> None:
        self._source, self._recording, self._observer = source, recording, observer
        self.plan, self._progress = plan or Plan(0), progress
        self._untracked = [one for name, one in GLOBALS.items() if name not in recording.tracked]
        self._events: list[FaultEvent] = []
        self._strictness = Strictness(recording.conditions)

    def __enter__(self) -> "Player":
        self.env = self._source.make()
        self._cleanup = contextlib.ExitStack()
        self._cleanup.enter_context(self._strictness.installed())
        return self

    def __exit__(self, *error: object) -> None:
        self._source.release(self.env)
        self._cleanup.close()
        self._events.clear()
        for name in ("env", "restorer", "_guarded"):  # so that the env can be collected
            vars(self).pop(name, None)

    @functools.cached_property
    def restorer(self) -> Restorer:
        return Restorer(self.env, snapshot_room(self._recording), self._cleanup)

    def latest(self) -> tuple[Any, Any]:
        """The observation and reward that the observer got from the latest call."""
        return self._guarded[1].lead_up(Transition(0, None, agent=self._observer))[-1][1:]

    def raised_where_recorded(self, played: Played) -> bool:
        """Whether an exception came from the recorded line, or from what has replaced that line."""
        then = (self._recording.conditions or {}).get("raised_at")
        now = raised_at(played.event.error) if played.event else None
        if not (then and now):
            return True
        is_gone = not then[1] or then[1] not in map(str.strip, linecache.getlines(now[0]))
        return then[0] == now[1] and (then[1] == now[2] or is_gone)

    def play(self, calls: Iterable[Call]) -> Iterator[Played]:
        """Make the calls, one for each item that is asked for."""
        guarded, journal = self._guarded
        for call in calls:
            if self._progress and call.number % 20 == 0:
                start = self.plan.start
                self._progress(call.number - start, len(self._recording) - start)
            self._events.clear()
            drew = self._make(guarded, call)
            played = Played(call, next(iter(self._events), None), drew_untracked=drew)
            stop_if_denied(played.event and played.event.error)
            recorded = None if call.step is None else self._recording.digests[call.step]
            # A fix changes a faulty step, so any value will do there.
            if recorded is not None and recorded["ended"] != FAULTY:
                digest, raised = journal.latest_digest(), played.event and played.event.error
                has_ended_early = digest["ended"] == 1 and recorded["ended"] != 1
                is_stuck = bool(raised is not None or has_ended_early)
                matches = is_same(digest, recorded)
                played = played._replace(matches=matches, is_stuck=is_stuck, digest=digest)
            yield played

    def play_all(self, calls: Iterable[Call]) -> Played | None:
        """Make the calls, and return what came of the last."""
        last = deque(self.play(calls), maxlen=1)
        return last[0] if last else None

    @functools.cached_property
    def _guarded(self) -> tuple[Any, Any]:
        env, layers, options = self.env, self._recording.action_layers, options_of(self._recording)
        try:
            for name in reversed(layers or ()):
                bounds = options.pick("action_bounds")
                env = ClampAction(env, **bounds) if name == "ClampAction" else NormalizeAction(env)
            checks = options.pick(*CHECK_OPTIONS)
            guarded = compose(env, options) if layers is None else CheckFinite(env, **checks)
            if guard_of(guarded).action_layers is not None and layers is None:
                raise TypeError("it was for several agents")
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            raise CannotRebuild(f"the recorded guard does not fit the env ({error})") from None
        guard = guard_of(guarded)
        guard.listen_alone(self._events.append)
        return guarded, guard.keep_journal(max_mb=1)

    def _make(self, guarded: Any, call: Call) -> bool:
        """Returns whether a step of the last episode drew from an untracked generator."""
        entropy: list[int] = []
        keywords: dict[str, Any] = {}
        reset, is_aec = None, is_a(self.env, "pettingzoo", "AECEnv")
        if values := self.plan.values.get(call.number):
            self.restorer.put(values)
        for mark in call.marks:
            if "attributes" in mark:
                self.restorer.put_scalars(mark["attributes"])
            generators.restore(self.env, mark["generators"])
            reset = reset or mark["reset"]
            keywords |= _stored_part(mark.get("keywords", {}))
            entropy = mark["generators"].get(generators.ENTROPY, entropy)
        watched = self._untracked if call.step else []
        before = [one.snapshot() for one in watched]
        with self._strictness.applied():
            if reset is not None:
                options = _stored_part(reset["options"])
                with seeded_with(entropy) if entropy else contextlib.nullcontext():
                    guarded.reset(seed=reset["seed"], options=options, **keywords)
            else:
                action = guard_of(guarded).unpack_action(call.action)
                if (self._recording.conditions or {}).get("tensor_actions"):
                    action = guard_of(guarded).own_types.as_tensors(action)
                guarded.step(next(iter(action.values())) if is_aec else action, **keywords)
        drew = before != [one.snapshot() for one in watched]
        if call.number == len(self._recording) - 1 and not self._events:
            if self._observer == STATE:
                guarded.state()
            elif is_aec and self._observer is not None:
                guarded.observe(self._observer)
        return drew


def options_of(recording: Recording) -> Options:
    """The options to play it with. Exception names from a file would be imported, so they go."""
    changes = {"record_dir": None, "recover_from": (), "on_outlier": "ignore"}
    return Options.from_keywords({**recording.options, **changes})


def with_outlier_limit(recording: Recording, fault: Fault) -> Recording:
    """A new guard has not seen what made a value an outlier, so it is given that limit."""
    limits = {fault.field: size_and_limit(fault)[1]} if fault.kind == "outlier" else {}
    return dataclasses.replace(recording, options=with_limits(recording.options, limits))


def snapshot_room(recording: Recording) -> float:
    """What one snapshot of attributes could take, when it was recorded."""
    return options_of(recording).max_history_mb * 1e6 * SHARE


def same_fault(recorded: Fault, faults: list[Fault]) -> Fault | None:
    """The one of these faults that is the recorded one again, if any."""
    has_message = recorded != without_message(recorded)

    def identity(fault: Fault) -> tuple[object, ...]:
        fault = fault if has_message else without_message(fault)
        error = _FLEETING.sub("#", fault.detail) if fault.kind == "exception" else None
        kind = "magnitude" if fault.kind == "outlier" else fault.kind
        return kind, fault.field, fault.index, str(fault.agent), error

    again = (fault for fault in faults if identity(fault) == identity(recorded))
    return next((dataclasses.replace(fault, kind=recorded.kind) for fault in again), None)


def _stored_part(options: object) -> Any:
    if isinstance(options, dict):
        return {key: value for key, value in options.items() if not isinstance(value, Unstored)}
    return None if isinstance(options, Unstored) else options
