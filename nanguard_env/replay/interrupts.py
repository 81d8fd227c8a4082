"""Interrupting a thread that is stuck in the env."""

import ctypes
import signal
import sys
import threading


def interrupt(thread: threading.Thread) -> None:
    """Raise KeyboardInterrupt in it, as Ctrl+C would."""
    ident = thread.ident or 0
    if thread is not threading.main_thread():
        interruption = ctypes.py_object(KeyboardInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), interruption)
    elif sys.platform == "win32":
        signal.raise_signal(signal.SIGINT)
    else:  # only a signal that is sent to the thread itself ends its wait
        signal.pthread_kill(ident, signal.SIGINT)
