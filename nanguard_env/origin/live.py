"""Naming the line in the run itself. After a fault, the env's own calls are traced for a while.

A rare fault outlasts that, so NumPy's float errors are heard until the line is known.
"""

import functools
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol, cast

from ..faults import Fault, Inspection
from ..recovery import FaultEvent
from ..stack import has_workers, innermost, layers, local_sub_envs
from ..user_code import UserCode
from . import bugs, float_errors
from .bugs import Bug, Kin
from .origin import Origin, unknown
from .source import Birth, limit_for
from .suspects import Suspects
from .untraced import beyond_tracing, of_exception

_PATIENCE = 10  # calls, from a float error to the fault that it leads to
_IN_WORKERS = "The envs run in other processes. Guard each sub-env, and the run names the line."
_TOO_RARE = "No trace has caught it being made, and the time for traces is used up."
_tracing = threading.Lock()  # traced code is the whole process's, so one call has it at a time
_traces: weakref.WeakValueDictionary[int, "LiveTrace"] = weakref.WeakValueDictionary()
_wrapped: weakref.WeakKeyDictionary[type, dict[tuple[str, ...], type]] = weakref.WeakKeyDictionary()


class BackEnd(Protocol):
    """What traces one env."""

    limit: float  # the size from which it follows finite values

    def call(self, function: Callable[[], Any], clock: int, seconds: float) -> Any:
        """Call it once, and return what it does."""

    def origin(self, fault: Fault, found: Inspection, is_new: bool) -> Origin | None:
        """That of a fault of the latest call. None, if a later fault may show more."""


class LiveTrace:
    """One guard's part in the search for the origins of its class's bugs."""

    def __init__(self, env: object, is_enabled: bool) -> None:
        self.env, self.is_enabled = env, is_enabled
        self.is_on = False  # until it is, a guard need not go through `call`
        self.on_start: Callable[[], object] | None = None  # as another env's fault turns it on
        self.birth: Birth = lambda address: None
        self._torch_rows = 0  # of a batch that returns torch's tensors
        self._back_end: BackEnd | None = None
        self._class: type | None = None
        self._kin: Kin | None = None
        self._clock = self._calls = 0
        self._suspects = Suspects(_PATIENCE)
        self._has_had_fault = self._was_traced = False

    def __getstate__(self) -> tuple[object, bool]:
        """A copy starts afresh, and joins the others at its own first fault."""
        return self.env, self.is_enabled

    def __setstate__(self, state: tuple[object, bool]) -> None:
        LiveTrace.__init__(self, *state)

    def join(self) -> type:
        """From now on, a fault of any env of its class starts this trace too. Returns the class."""
        if self._class is None:
            self._class, _traces[id(self)] = _class_of(self.env), self
            if kin := bugs.current_kin(self._class):
                self.adopt(self._class, kin)
        return self._class

    def adopt(self, kind: type, kin: Kin) -> None:
        """Take part in the search for these bugs, if they are those of its own class."""
        if kind is self._class and kin is not self._kin and not self._has_had_fault:
            self._kin, self._back_end = kin, None
        self.is_on |= self.is_enabled and kin is self._kin
        if self.is_on and self.on_start is not None:
            self.on_start()

    def stand_alone(self) -> None:
        """For a guard that is no part of the run: it shares no bug, and is off until enabled."""
        self._class, self._kin = _namesake(self.join()), None
        self._has_had_fault = False
        self.enable(False)

    def enable(self, is_enabled: bool) -> None:
        """Whether a fault starts it."""
        self.is_enabled, self.is_on = is_enabled, self.is_on and is_enabled

    @property
    def is_of_torch(self) -> bool:
        """Whether the env is a batch that returns torch's tensors."""
        return self._torch_rows > 0

    def show_tensors(self, rows: int, tensors: dict[str, list[Any]]) -> None:
        """For a batch that returns torch's: the latest call's by field, and then the final ones."""
        self._torch_rows = rows
        if self._back_end is not None and hasattr(self._back_end, "tensors"):
            self._back_end.tensors = tensors
        else:
            self._back_end = None

    def close(self) -> None:
        """Let go of what the trace holds."""
        self._back_end = None

    def call(self, clock: int, function: Any, /, *args: object, **named: object) -> Any:
        """Call a method of the env, exactly once. The `clock` counts its steps and resets."""
        self._was_traced = False
        open_bugs = self._open_bugs() if self.is_on else []
        if not open_bugs:
            self.is_on, self._back_end = False, None
            return function(*args, **named)
        is_next, self._clock = clock != self._clock, clock
        self._calls += is_next
        if hunted := [bug for bug in open_bugs if not bug.allowance.is_spent]:
            untraced = functools.partial(function, *args, **named)
            function, args, named = self._traced, (untraced, hunted, is_next), {}
        else:
            self._back_end = None
        return float_errors.call(self._hear_float_error, function, args, named)

    def hear(self, event: FaultEvent) -> dict[Fault, Bug]:
        """Learn what the trace shows of each fault, or start one. Returns their bugs."""
        kind, kin = self.join(), self._own_kin()
        found_bugs = {fault: kin.bug(self._name_for(fault), fault) for fault in event.faults}
        if not self.is_enabled or event.decision.response == "warned":  # an outlier is no fault
            return found_bugs
        for found in event.inspections:
            for fault in found.faults:
                bug, has_own_line = found_bugs[fault], found.raw.error is not None
                is_open = not bug.is_settled and (bug.is_pursued or kin.has_room())
                if fault.side == "env" and (has_own_line or is_open):
                    self._pursue(bug, fault, found, found.raw.owner not in event.lasting)
        for reference in _traces.valuerefs() if self._open_bugs() else ():
            if trace := reference():
                trace.adopt(kind, kin)
        return found_bugs

    def _pursue(self, bug: Bug, fault: Fault, found: Inspection, is_new: bool) -> None:
        is_first, bug.is_pursued = not bug.is_pursued, True
        suspect = self._suspects.take(fault.kind, self._clock)
        # Until some calls have gone well, a line that errs in each of them looks like any other.
        suspect = suspect if self._calls > 2 * _PATIENCE else None
        origin: Origin | None
        if has_workers(self.env):
            origin = unknown(_IN_WORKERS, fault.step)
        elif found.raw.error is not None:
            origin = of_exception(found.raw.error, self._user_code, fault.step)
        elif origin := beyond_tracing(fault):
            may_have_suspect = fault.kind == "simulator"  # as when it was sent a force of NaN
            origin = None if may_have_suspect and (is_first or not is_new) else origin
        else:
            origin = self._read(fault, found, is_new) if self._was_traced else None
            if origin is None and bug.allowance.is_spent and (is_new or is_first):
                origin = self._try_again(bug, fault)
        if suspect and is_new:
            if origin and self.is_of_torch and origin.kind in ("data", "unknown"):
                bug.learn(suspect)
                origin = unknown("torch has only taken in what NumPy made.")  # so the suspect stays
            elif origin is None or not self._was_traced or fault.kind == "simulator":
                bug.learn(suspect)
        if origin:
            bug.learn(origin)

    def _read(self, fault: Fault, found: Inspection, is_new: bool) -> Origin | None:
        try:
            return self._back_end.origin(fault, found, is_new) if self._back_end else None
        except Exception as error:  # an env can return anything, and the run matters more
            return _failed(error)

    def _try_again(self, bug: Bug, fault: Fault) -> Origin | None:
        if not bug.schedule:
            return unknown(_TOO_RARE, fault.step)
        bug.allowance = bug.schedule.next_try()
        return None

    def _traced(self, function: Callable[[], Any], hunted: list[Bug], is_next: bool) -> Any:
        if not _tracing.acquire(blocking=False):
            self._back_end = None  # it would not know what this call has changed
            return function()
        began = time.thread_time()  # which leaves out what an env spends waiting
        try:
            self._back_end = self._back_end_for(hunted)
            if self._back_end is None:
                return function()
            self._was_traced = True
            seconds = max(bug.allowance.seconds for bug in hunted)
            return self._back_end.call(function, self._clock, seconds)
        finally:
            _tracing.release()
            for bug in hunted:
                bug.allowance.seconds -= time.thread_time() - began
                bug.allowance.calls -= is_next

    def _back_end_for(self, hunted: list[Bug]) -> BackEnd | None:
        try:
            limit = min(limit_for(bug.fault) for bug in hunted)
            if self._back_end is not None and self._back_end.limit <= limit:
                return self._back_end
            if self._torch_rows:
                from .torch.batch_trace import BatchTrace

                return BatchTrace(self._torch_rows, limit)
            from .python.env_trace import EnvTrace

            return EnvTrace(self.env, self._user_code, cast(Kin, self._kin), limit, self.birth)
        except Exception as error:  # an env can hold anything, and the run matters more
            for bug in hunted:
                bug.learn(_failed(error))
            return None

    def _name_for(self, fault: Fault) -> str:
        if fault.sub_env is not None and (sub_envs := local_sub_envs(self.env)):
            return type(innermost(sub_envs[fault.sub_env])).__name__
        return self.join().__name__

    def _open_bugs(self) -> list[Bug]:
        known = self._kin.bugs.values() if self._kin else ()
        return [bug for bug in known if bug.is_pursued and not bug.is_settled]

    def _own_kin(self) -> Kin:
        if not self._has_had_fault:
            kind = self.join()
            kin = bugs.by_class[kind] = bugs.current_kin(kind) or Kin()
            self.adopt(kind, kin)
            self._has_had_fault = True
        return cast(Kin, self._kin)

    @functools.cached_property
    def _user_code(self) -> UserCode:
        return UserCode(self.env, *local_sub_envs(self.env))

    def _hear_float_error(self, message: str, frames: float_errors.Frames) -> None:
        self._suspects.add(tuple(self._user_code.site_lines(frames)), message, self._clock)


def _class_of(env: object) -> type:
    """With the user's own wrappers, an env counts as one of another class."""
    *wrappers, kind = map(type, layers(next(iter(local_sub_envs(env)), env)))
    if has_workers(env):  # what they run is not known here
        return _namesake(kind)
    own = tuple(one.__qualname__ for one in wrappers if UserCode().has_class(one))
    return _wrapped.setdefault(kind, {}).setdefault(own, _namesake(kind)) if own else kind


def _namesake(kind: type) -> type:
    """A class that shares no bug with it."""
    return type(kind.__name__, (), {})


def _failed(error: Exception) -> Origin:
    return unknown(f"Tracing failed with {type(error).__name__}.")
