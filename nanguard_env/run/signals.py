"""The script gets each signal once, as it would if it were the command's own process.

A signal to the whole group, such as Ctrl-C, reaches the script by itself. One to the command alone
must be passed on. Nothing in a signal tells the two apart, so a witness in the same group looks
whether it has got one too. Run as a script, this file is that witness.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time

_NAMES = "INT", "BREAK", "TERM", "HUP", "QUIT", "USR1", "USR2", "ALRM", "XCPU"
_PASSED_ON = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]
_PATIENCE = 0.05  # seconds. A scheduler signals the processes of a job one by one


class Relay:
    """While it is entered, this process outlives the signals that it passes on."""

    def __enter__(self) -> "Relay":
        self._cleanup, self._witness = contextlib.ExitStack(), None
        if sys.platform != "win32":  # where a console signals all its processes, and nothing else
            before = signal.pthread_sigmask(signal.SIG_BLOCK, _PASSED_ON)  # the witness inherits it
            command = [sys.executable, "-I", "-S", __file__]
            self._witness = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0)
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
            self._cleanup.enter_context(self._witness)
            self._cleanup.callback(self._witness.kill)
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def pass_to(self, process_id: int) -> None:
        """Call this once the script has started, and so has inherited what is to be ignored."""
        self._tell(process_id)
        for number in _PASSED_ON:
            self._cleanup.callback(signal.signal, number, signal.signal(number, self._tell))

    def _tell(self, number: int, frame: object = None) -> None:
        if self._witness and self._witness.stdin:
            with contextlib.suppress(OSError):
                os.write(self._witness.stdin.fileno(), b"%d\n" % number)


def end_like(code: int) -> int:
    """Die of the signal that has ended the script, if one has. Returns the exit code otherwise."""
    if code >= 0 or sys.platform == "win32":
        return code
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # ours would overwrite the script's
    with contextlib.suppress(OSError):  # SIGKILL has no handler
        signal.signal(-code, signal.SIG_DFL)
    os.kill(os.getpid(), -code)
    return 128 - code


def _witness() -> None:
    numbers = map(int, sys.stdin)
    if script := next(numbers, None):
        for number in numbers:
            time.sleep(_PATIENCE)
            if number in signal.sigpending():
                signal.sigwait([number])
            else:
                os.kill(script, number)
        os.kill(script, signal.SIGKILL)  # the command has been killed, which was meant for it


if __name__ == "__main__":
    with contextlib.suppress(ProcessLookupError):
        _witness()
