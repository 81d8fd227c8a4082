"""Where a shield begins and ends: around a call, for a whole process, or in a worker."""

import atexit
import contextlib
import functools
import gc
import logging
import os
import queue
import shutil
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from ...errors import NanGuardError
from . import audit, landlock
from .mirror import compiled_kernels
from .patching import patch, patched
from .state import EVERY_THREAD, Shield, Stopped, current, shields, stop_if_denied, unshielded

_Result = TypeVar("_Result")
_errands: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
_SECONDS_FOR_THREADS = 2  # one that outlives this is no longer shielded


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """For this thread and those that it starts. A stop comes out as a NanGuardError."""
    with contextlib.ExitStack() as stack:
        shield = current() or stack.enter_context(_new_shield())
        outer, shield.waiting = shield.waiting, threading.current_thread()
        try:
            try:
                yield
            except Exception as error:
                stop_if_denied(error)
                raise
            except Stopped as stop:
                with shield.lock:  # the env has let go, and a large heap takes long to collect
                    shield.waiting = outer
                traceback.clear_frames(stop.__traceback__)
                gc.collect()  # so that the env's finalizers run while it is shielded
                raise
        finally:
            with shield.lock:
                shield.waiting = outer
            if reason := shield.take_reason():
                raise NanGuardError(reason) from None


def shield_process() -> None:
    """For every thread, until the process exits. This cannot be undone."""
    shield = Shield(scratch := tempfile.mkdtemp(prefix="nanguard_"))
    threading.Thread(target=_run_errands, daemon=True).start()  # Landlock binds only later threads
    remove = functools.partial(shutil.rmtree, scratch, ignore_errors=True)
    atexit.register(_in_process, os.getpid(), functools.partial(outside, remove))
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), shield.mirror.temporary))
    tempfile.tempdir = shield.mirror.temporary
    if not os.path.isdir(compiled_kernels()):
        os.environ.setdefault("WARP_CACHE_PATH", shield.mirror.temporary)
    # A GPU's driver writes to /dev and /proc.
    shield.has_landlock = landlock.confine([scratch, "/dev", "/proc", compiled_kernels()])
    _cover_process(shield)


def work_shielded(scratch: str, work: Callable[[], object]) -> None:
    """In a worker process, with the scratch folder of the process that has started it."""
    _cover_process(Shield(scratch))
    with unshielded(False), contextlib.suppress(Stopped):  # that process reports the stop
        work()


def outside(errand: Callable[[], _Result]) -> _Result:
    """Write something of our own, where the user has asked for it."""
    if not shields.get(EVERY_THREAD):
        with unshielded():
            return errand()
    _errands.put((errand, done := Future[_Result]()))
    return done.result()


def _cover_process(shield: Shield) -> None:
    audit.listen()
    patch()
    shield.lasts_to_exit, shields[EVERY_THREAD] = True, shield


def _run_errands() -> None:
    with unshielded():
        while True:
            errand, done = _errands.get()
            try:
                done.set_result(errand())
            except Exception as error:
                done.set_exception(error)


def _in_process(pid: int, errand: Callable[[], object]) -> None:
    if os.getpid() == pid:  # a forked child has no thread for errands
        errand()


@contextlib.contextmanager
def _new_shield() -> Iterator[Shield]:
    audit.listen()
    folder = tempfile.TemporaryDirectory(prefix="nanguard_", ignore_cleanup_errors=True)
    with folder as scratch, patched():
        shield = shields[threading.current_thread()] = Shield(scratch)
        try:
            with shield.undo:
                try:
                    yield shield
                finally:
                    _await_threads(shield)
        finally:
            for thread in [thread for thread, its in list(shields.items()) if its is shield]:
                del shields[thread]
            _forget(shield)


def _await_threads(shield: Shield) -> None:
    """One that is about to end, as after a `close` that saves in the background, ends shielded."""
    deadline = time.monotonic() + _SECONDS_FOR_THREADS
    for thread, its in list(shields.items()):
        if its is shield and not thread.daemon and thread is not threading.current_thread():
            with contextlib.suppress(RuntimeError):  # it has failed to start
                thread.join(max(deadline - time.monotonic(), 0))


def _forget(shield: Shield) -> None:
    """Take away what would go on writing to the scratch folder, where the user means a file."""
    for name in shield.incomplete_modules - {"__main__"}:
        package, _, attribute = name.rpartition(".")
        if sys.modules.pop(name, None) and package in sys.modules:
            vars(sys.modules[package]).pop(attribute, None)
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in list(getattr(logger, "handlers", ())):
            file = getattr(getattr(handler, "stream", None), "name", None)
            is_in_scratch = str(file).startswith(shield.mirror.scratch)
            if is_in_scratch and isinstance(handler, logging.FileHandler):
                logging.Logger.removeHandler(logger, handler)  # type: ignore[arg-type]
                handler.close()
