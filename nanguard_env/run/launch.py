"""The command's own process. It starts the run, waits for it, and says what came of it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from typing import Any

from .. import ledger
from . import signals
from .summary import summary

_BOOT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


def launch(command: list[str], settings: dict[str, Any]) -> int:
    """Returns the command's exit code, which is negative if a signal has ended it."""
    folder = tempfile.mkdtemp(prefix="nanguard-")
    try:
        text = json.dumps(settings | {"folder": folder, "began": time.time()})
        path = os.pathsep.join(filter(None, [_BOOT, os.environ.get("PYTHONPATH")]))
        variables = {**os.environ, "PYTHONPATH": path, "NANGUARD_RUN": text}
        with signals.Relay() as relay:
            process = subprocess.Popen(command, env=variables, close_fds=False)
            relay.pass_to(process.pid)
            code = process.wait()
            _say(summary(ledger.read(folder), settings))
        return code
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _say(text: str) -> None:
    try:
        print(text, file=sys.stderr, flush=True)
    except OSError:  # the terminal or the pipe has gone, and the exit code still matters
        sys.stderr = None
