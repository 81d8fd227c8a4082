"""Tracing the updates that follow a bad one. The weights are as they were, so it may come again."""

import sys
import threading
import weakref

import torch

from ...libraries.torch import current_mode, is_in_backward
from ..schedule import Allowance, Schedule
from .tracer import Tracer


class Hunt:
    """Each bad update starts a try, until one has found the source or none is left."""

    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self._schedule = Schedule()
        self._own: _LastingTrace | None = None  # None while it shares another learner's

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
        self.resume()
        return self.tracer is not None

    @torch.compiler.disable
    def after_update(self) -> None:
        """Call this while there is a tracer."""
        if self._own is not None:
            self._own.tracer.allowance.calls -= 1
        if self.tracer is None or self.tracer.allowance.is_spent:
            self.stop()
        else:
            self.tracer.forget_nodes()

    def end(self) -> None:
        """For good, as the source is known."""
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
