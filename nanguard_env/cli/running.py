"""Running one command: its output, its errors and its exit code."""

import contextlib
import io
import json
import os
import pkgutil
import sys
import traceback
from argparse import Namespace

from ..errors import NanGuardError
from ..readable import printable
from ..user_code import is_library
from .output import Output, plain


def run_command(arguments: Namespace, owns_process: bool) -> int:
    """A command prints for people, and returns its exit code and what `--json` prints."""
    command = pkgutil.resolve_name(f"{__package__}.{arguments.run}")
    if owns_process and not getattr(arguments, "allow_outside", True):
        from ..replay.shield import shield_process

        shield_process()
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as with `python -m`, so that the user's modules are found
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    output = Output(quiet=arguments.json)
    try:
        # What an env prints must not end up inside the JSON.
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            code, data = command(arguments, output)
    except BrokenPipeError:
        raise SystemExit(0) from None
    except (Exception, SystemExit) as error:  # ours, or from the user's code that makes the env
        if isinstance(error.__context__, BrokenPipeError):  # rich exits, as after `| head`
            raise
        code, data = 2, {"error": _explain(error)}
        print(f"nanguard: {printable(data['error'])}", file=sys.stderr)
    if arguments.json:
        print(json.dumps(plain(data), indent=2, allow_nan=False))
    return code


def _explain(error: BaseException) -> str:
    if isinstance(error, NanGuardError | OSError):
        return str(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library(f.filename)]
    own = [frame for frame in frames if frame.filename != sys.argv[0]]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
