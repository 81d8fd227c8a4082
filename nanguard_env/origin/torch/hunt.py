"""Tracing the updates that follow a bad one. The weights are as they were, so it may come again."""

import sys
import threading
import weakref

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .tracer import TRIES, Tracer, running_node


class Hunt:
    """Each bad update starts a try, until one has found the source or none is left."""

    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self._tries, self._updates_left = list(TRIES), 0
        self._leave = _Leave()

    def start(self) -> bool:
        """Returns whether the next updates are traced."""
        if self.tracer is not None and self.tracer.seconds_left <= 0:
            self.stop()
        if self.tracer is None and self._tries:
            mode, self._leave = _get_current_dispatch_mode(), _Leave()
            if mode is None:
                seconds, self._updates_left = self._tries.pop(0)
                self.tracer = self._leave.tracer = Tracer(seconds, self._leave.soon)
                weakref.finalize(self, setattr, self.tracer, "seconds_left", 0).atexit = False
            elif isinstance(mode, Tracer):  # another learner's, which sees these updates too
                self.tracer, self._updates_left = mode, self._tries[0][1]
        self.resume()
        return self.tracer is not None

    @torch.compiler.disable
    def after_update(self) -> None:
        """Call this while there is a tracer."""
        self._updates_left -= 1
        if self.tracer is None or self._updates_left < 0 or self.tracer.seconds_left <= 0:
            self.stop()
        else:
            self.tracer.forget_nodes()

    def end(self) -> None:
        """For good, as the source is known."""
        self._tries.clear()
        self.stop()

    def pause(self) -> None:
        """For what is no update, such as a rollout."""
        self._leave.now()

    def resume(self) -> None:
        """After a pause."""
        if self._leave.tracer is not None and _get_current_dispatch_mode() is None and self.tracer:
            self._leave.thread = threading.get_ident()
            self.tracer.__enter__()

    def stop(self) -> None:
        """End this try."""
        self.tracer = None
        if (own := self._leave.tracer) is not None:
            own.seconds_left = 0
            self._leave.now()


class _Leave:
    """Takes a tracer off torch's stack of modes, which each thread has one of."""

    def __init__(self) -> None:
        self.tracer: Tracer | None = None
        self.thread = 0

    def now(self) -> bool:
        # Within an operation or a backward pass, torch would put the mode back afterwards.
        if self.tracer is None or _get_current_dispatch_mode() is not self.tracer or _in_backward():
            return False
        self.tracer.__exit__(None, None, None)
        return True

    def soon(self) -> None:
        """From within an operation, for a loop that makes no more updates."""
        if sys.getprofile() is None and self.thread == threading.get_ident():
            sys.setprofile(self._try)

    def _try(self, *_: object) -> None:
        if self.now():
            sys.setprofile(None)


def _in_backward() -> bool:
    return running_node() is not None or torch._C._current_graph_task_id() != -1  # noqa: SLF001
