"""The command line: its arguments and exit codes."""

import argparse
import ast
import contextlib
import io
import json
import os
import sys
import traceback
from collections.abc import Sequence

from ..errors import NanGuardError, printable
from ..replay.rebuild.sources import ENV_FORMS
from ..replay.shield import shield_process
from ..user_code import is_library
from ..version import __version__
from . import commands
from .demo import demo
from .output import Output, plain
from .replay import replay

_FOLDER = "nanguard_incidents"


def parser() -> argparse.ArgumentParser:
    """The arguments of every command."""
    root = argparse.ArgumentParser(
        prog="nanguard",
        description="Find, inspect and replay the NaNs of an RL env.",
        epilog="Exit 0: fine, or reproduced. 1: check found a fault, or replay did not "
        "reproduce. 2: bad usage or unreadable input.",
    )
    root.add_argument("--version", action="version", version=__version__)
    as_json: dict = {"action": "store_true", "help": "print JSON"}
    root.add_argument("--json", **as_json)
    argument: dict = {"type": _argument, "action": "append", "default": [], "metavar": "NAME=VALUE"}
    argument["help"] = "an argument for the env's class or function; it can be given many times"
    outside: dict = {"action": "store_true"}
    outside["help"] = "let the env start processes, connect to servers and write where it likes"
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: commands.Command, summary: str) -> argparse.ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", **as_json, default=argparse.SUPPRESS)
        command.set_defaults(run=run)
        return command

    add("demo", demo, "catch, record and replay a fault of a small built-in env")

    check = add("check", commands.check, "review an env and search for its faults")
    check.add_argument("env", metavar="ENV", help=ENV_FORMS)
    check.add_argument("--arg", **argument)
    check.add_argument("--allow-outside", **outside)
    check.add_argument("--seed", type=int, default=0)
    check.add_argument("--max-steps", type=int, default=100_000, metavar="N")
    check.add_argument("--max-seconds", type=float, default=10.0, metavar="S")
    check.add_argument("--record-dir", default=_FOLDER, metavar="DIR")

    listing = add("list", commands.list_incidents, "list the incidents in a folder")
    listing.add_argument("directory", nargs="?", default=_FOLDER, metavar="DIR")

    show = add("show", commands.show, "print an incident and the steps before it")
    show.add_argument("file", metavar="FILE")

    again = add("replay", replay, "run an incident again, and name the line that made it")
    again.add_argument("file", metavar="FILE", help="an incident, or a folder of them")
    again.add_argument("--env", help=f"the env to use in place of the recorded one: {ENV_FORMS}")
    again.add_argument("--arg", **argument)
    again.add_argument("--allow-outside", **outside)
    again.add_argument("--pdb", action="store_true", help="stop in the frame that made the value")
    again.add_argument("--render", metavar="OUT.gif", help="write the last steps as a GIF")

    export = add("export", commands.export, "write an incident as one whole file, with its text")
    export.add_argument("file", metavar="FILE")
    export.add_argument("out", metavar="OUT")

    report = add("report", commands.report, "write one HTML page about a folder of incidents")
    report.add_argument("directory", nargs="?", default=_FOLDER, metavar="DIR")
    report.add_argument("--out", default="nanguard_report.html", metavar="FILE.html")
    return root


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code. With no `argv`, the process is the command's."""
    arguments = parser().parse_args(argv)
    if argv is None and not getattr(arguments, "allow_outside", True):
        shield_process()
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # as with `python -m`, so that the user's modules are found
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    output = Output(quiet=arguments.json)
    try:
        # What an env prints must not end up inside the JSON.
        with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
            code, data = arguments.run(arguments, output)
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


def _argument(text: str) -> tuple[str, object]:
    name, has_value, value = text.partition("=")
    if not (has_value and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError):
        return name, value


def _explain(error: BaseException) -> str:
    if isinstance(error, NanGuardError | OSError):
        return str(error)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not is_library(f.filename)]
    own = [frame for frame in frames if frame.filename != sys.argv[0]]
    place = f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"
