"""Ends a call of the env that does not return, and says which line it was stuck on."""

import ast
import contextlib
import linecache
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import FrameType

from ..origin import Origin
from ..origin.python.numbers import is_number, show
from ..replay.interrupts import interrupt
from ..replay.shield import callers
from ..user_code import is_library

_TICK, _SAMPLES, _TRIES = 0.1, 20, 30


class Watchdog:
    """Interrupts this thread, as Ctrl+C would, once the time that was allowed has passed.

    `give_up` is called, from another thread, if the env does not let itself be interrupted.
    """

    def __init__(self, give_up: Callable[[Origin], None] | None = None) -> None:
        self.origin: Origin | None = None
        self._thread, self._give_up = threading.current_thread(), give_up
        self._allowed, self._since = float("inf"), 0.0
        self._done, self._interrupting = threading.Event(), threading.Lock()

    def allow(self, seconds: float) -> None:
        """From now on."""
        self._since, self._allowed = time.monotonic(), seconds

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """A hang ends the block, and sets `origin`."""
        is_main = self._thread is threading.main_thread()
        handler = signal.signal(signal.SIGINT, signal.default_int_handler) if is_main else None
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield
        except KeyboardInterrupt:
            if self.origin is None:
                raise
        finally:
            with self._interrupting:
                self._done.set()
            if handler is not None:
                signal.signal(signal.SIGINT, handler)

    def _watch(self) -> None:
        while not self._done.wait(_TICK):
            since = self._since
            if time.monotonic() - since > self._allowed:
                origin = _stuck_at([self._sample() for _ in range(_SAMPLES)], self._allowed)
                if since == self._since:
                    break
        else:
            return
        for _ in range(_TRIES):  # a bare `except:` swallows an interruption
            with self._interrupting:
                if self._done.is_set():
                    return
                self.origin = origin
                interrupt(self._thread)
            self._done.wait(_TICK)
        if self._give_up and not self._done.is_set():
            self._give_up(origin)

    def _sample(self) -> dict[FrameType, int]:
        """The env's frames, innermost first, with the line that each is on."""
        time.sleep(_TICK / _SAMPLES)
        top = sys._current_frames().get(self._thread.ident or 0)  # noqa: SLF001
        return {frame: frame.f_lineno for frame in callers(top)} if top else {}


def _stuck_at(samples: list[dict[FrameType, int]], seconds: float) -> Origin:
    """The innermost frame that never returned, and the `while` around the lines that it was on."""
    lasting = [frame for frame in samples[0] if all(frame in sample for sample in samples)]
    own = [frame for frame in lasting if not is_library(frame.f_code.co_filename)] or lasting
    slow = f"still running after {seconds:g} seconds. If it is only slow, raise max_seconds."
    if not own:
        return Origin("unknown", f"Compiled code was {slow}")
    frame, file = own[0], own[0].f_code.co_filename
    lines = {sample[frame] or 0 for sample in samples}
    line, what, inputs = min(lines), "line", {}
    if loop := _loop_around(file, lines):
        names = [node.id for node in ast.walk(loop.test) if isinstance(node, ast.Name)]
        inputs = {n: show(frame.f_locals[n]) for n in names if is_number(frame.f_locals.get(n))}
        line, what = loop.lineno, "loop"
    source = linecache.getline(file, line).strip()
    return Origin("hang", f"This {what} was {slow}", file, line, source, inputs=inputs)


def _loop_around(file: str, lines: set[int]) -> ast.While | None:
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
    except SyntaxError:  # a notebook's cell, or a file that has been edited
        return None
    loops = [node for node in nodes if isinstance(node, ast.While)]
    around = [
        one for one in loops if one.lineno <= min(lines) <= max(lines) <= (one.end_lineno or 0)
    ]
    return around[-1] if around else None
