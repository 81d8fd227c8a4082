"""Tracing the updates that follow a bad one. The weights are as they were, so it may come again."""

import os
import sys
import threading
import weakref

import numpy as np
import torch

from ...libraries.torch import current_mode, is_in_backward
from ...user_code import GUARDS, PACKAGE, file_of, is_library
from .. import Origin, float_errors
from ..schedule import Allowance, Schedule
from ..suspects import Suspects
from .tracer import Tracer

_PATIENCE = 2  # healthy updates. SAC steps three optimizers on each batch
_NUMPY = os.path.dirname(np.__file__) + os.sep


class Hunt:
    """Each bad update starts a try, until one has found the source or none is left."""

    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self._schedule = Schedule()
        self._own: _LastingTrace | None = None  # None while it shares another learner's
        self._errors: _FloatErrors | None = None  # which are heard until the source is known

    def start(self) -> bool:
        """Returns whether the next updates are traced."""
        if self.tracer is not None and self.tracer.allowance.is_spent:
            self.stop()
        if self.tracer is None and self._schedule:
            if (mode := current_mode()) is None:
                allowance = self._schedule.next_try()
                self._own = _LastingTrace(allowance)
                self.tracer = self._own.tracer
                weakref.finalize(self, allowance.end).atexit = False
            elif isinstance(mode, Tracer):  # another learner's, which sees these updates too
                self.tracer, self._own = mode, None
        if self._errors is None and (self.tracer is not None or self._schedule):
            self._errors = _FloatErrors()
        self.resume()
        return self.tracer is not None

    def suspect(self, kind: str) -> Origin | None:
        """Call this at each bad update. The line at which NumPy has made such a value for it."""
        errors = self._errors
        return errors.suspects.take(kind, errors.updates) if errors else None

    @property
    def is_on(self) -> bool:
        """Whether it needs to hear of healthy updates."""
        return self.tracer is not None or self._errors is not None

    @torch.compiler.disable
    def after_update(self) -> None:
        """Call this after each healthy one, while it `is_on`."""
        if self._errors is not None:
            self._errors.updates += 1
        if self._own is not None:
            self._own.tracer.allowance.calls -= 1
        if self.tracer is None or self.tracer.allowance.is_spent:
            self.stop()
        else:
            self.tracer.forget_nodes()

    def end(self) -> None:
        """For good, as the source is known or the run is over."""
        if self._errors is not None:
            self._errors.stop()
        self._errors = None
        self._schedule.end()
        self.stop()

    def pause(self) -> None:
        """For what is no update, such as a rollout."""
        if self._own is not None:
            self._own.leave()

    def resume(self) -> None:
        """After a pause."""
        if self._own is not None and self.tracer is not None and current_mode() is None:
            self._own.enter()

    def stop(self) -> None:
        """End this try."""
        self.tracer = None
        if self._own is not None:
            self._own.tracer.allowance.end()
            self._own.leave()


class _FloatErrors:
    """NumPy's, outside any guarded env. One that healthy updates have followed is routine."""

    def __init__(self) -> None:
        self.suspects, self.updates = Suspects(_PATIENCE), 0
        float_errors.start(self._hear)

    def stop(self) -> None:
        float_errors.stop(self._hear)

    def _hear(self, message: str, frames: float_errors.Frames) -> None:
        stack = [(file_of(frame), line) for frame, line in frames]
        if not any(file.startswith(GUARDS) for file, _ in stack):  # which keep it from the learner
            lines = [one for one in stack if not one[0].startswith((_NUMPY, PACKAGE))]
            own = [one for one in lines[1:] if not is_library(one[0])]
            self.suspects.add((*lines[:1], *own), message, self.updates)


class _LastingTrace:
    """A tracer that stays between calls on torch's stack of modes. Each thread has its own."""

    def __init__(self, allowance: Allowance) -> None:
        self.tracer = Tracer(allowance, self._leave_soon)
        self._thread = 0

    def enter(self) -> None:
        self._thread = threading.get_ident()
        self.tracer.__enter__()

    def leave(self) -> bool:
        # Within an operation or a backward pass, torch would put the mode back afterwards.
        if current_mode() is not self.tracer or is_in_backward():
            return False
        self.tracer.__exit__(None, None, None)
        return True

    def _leave_soon(self) -> None:
        """From within an operation, for a loop that makes no more updates."""
        if sys.getprofile() is None and self._thread == threading.get_ident():
            sys.setprofile(self._try_to_leave)

    def _try_to_leave(self, *_: object) -> None:
        if self.leave():
            sys.setprofile(None)
