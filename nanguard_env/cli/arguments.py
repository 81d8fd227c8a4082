"""The command line's arguments. Nothing heavy is imported until they have been read."""

import argparse
import ast
from typing import Any

from ..errors import ENV_FORMS
from ..flags import RECORD_DIR, SWITCHES, WITH_VALUE, flag
from ..version import __version__

_RUN = "run a script as it is, with a guard on each of its envs and learners"
_RUN_USAGE = "nanguard run [OPTIONS] (SCRIPT.py | -m MODULE | -- COMMAND) [ARGS]"


def parser() -> argparse.ArgumentParser:
    """The arguments of every command."""
    root = argparse.ArgumentParser(
        prog="nanguard",
        description="Find, inspect and replay the NaNs of an RL env.",
        epilog="Exit 0: fine, or reproduced. 1: check found a fault, or replay did not "
        "reproduce. 2: bad usage or unreadable input. run exits as its script does.",
    )
    root.add_argument("--version", action="version", version=__version__)
    as_json: dict = {"action": "store_true", "help": "print JSON"}
    root.add_argument("--json", **as_json)
    argument: dict = {"type": _argument, "action": "append", "default": [], "metavar": "NAME=VALUE"}
    argument["help"] = "an argument for the env's class or function; it can be given many times"
    outside: dict = {"action": "store_true"}
    outside["help"] = "let the env start processes, connect to servers and write where it likes"
    subparsers = root.add_subparsers(required=True, metavar="COMMAND")

    def add(name: str, run: str, summary: str) -> argparse.ArgumentParser:
        """`run` is the module in this folder, and the function."""
        command = subparsers.add_parser(name, help=summary, description=summary)
        command.add_argument("--json", **as_json, default=argparse.SUPPRESS)
        command.set_defaults(run=run)
        return command

    add(
        "demo",
        "demo:demo",
        "catch a fault of a small built-in env, name its line and prove the fix",
    )

    _add_run(subparsers)

    check = add("check", "check:check", "review an env and search for its faults")
    check.add_argument("env", metavar="ENV", help=ENV_FORMS)
    check.add_argument("--arg", **argument)
    check.add_argument("--allow-outside", **outside)
    check.add_argument("--seed", type=int, default=0)
    check.add_argument("--max-steps", type=int, default=100_000, metavar="N")
    check.add_argument("--max-seconds", type=float, default=10.0, metavar="S")
    check.add_argument("--record-dir", default=RECORD_DIR, metavar="DIR")

    listing = add("list", "files:list_incidents", "list the incidents in a folder")
    listing.add_argument("directory", nargs="?", default=RECORD_DIR, metavar="DIR")

    show = add("show", "files:show", "print an incident and the steps before it")
    show.add_argument("file", metavar="FILE")

    again = add("replay", "replay:replay", "run an incident again, and name the line that made it")
    again.add_argument("file", metavar="FILE", help="an incident, or a folder of them")
    again.add_argument("--env", help=f"the env to use in place of the recorded one: {ENV_FORMS}")
    again.add_argument("--arg", **argument)
    again.add_argument("--allow-outside", **outside)
    again.add_argument("--pdb", action="store_true", help="stop in the frame that made the value")
    again.add_argument("--render", metavar="OUT.gif", help="write the last steps as a GIF")

    export = add("export", "files:export", "write an incident as one whole file, with its text")
    export.add_argument("file", metavar="FILE")
    export.add_argument("out", metavar="OUT")

    report = add("report", "files:report", "write one HTML page about a folder of incidents")
    report.add_argument("directory", nargs="?", default=RECORD_DIR, metavar="DIR")
    report.add_argument("--out", default="nanguard_report.html", metavar="FILE.html")
    return root


def _add_run(subparsers: Any) -> None:
    """An option that is not given is left out of the arguments."""
    run = subparsers.add_parser("run", help=_RUN, description=_RUN, usage=_RUN_USAGE)
    run.argument_default, run.allow_abbrev = argparse.SUPPRESS, False
    run.set_defaults(run="run")
    for option, (value, summary) in WITH_VALUE.items():
        read = {"record_dir": _folder, "recover_from": _names}.get(option, _literal)
        run.add_argument(flag(option), dest=option, type=read, metavar=value, help=summary)
    for option, summary in SWITCHES.items():
        run.add_argument(flag(option), dest=option, action="store_false", help=summary)


def _argument(text: str) -> tuple[str, object]:
    name, has_value, value = text.partition("=")
    if not (has_value and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, not {text!r}")
    return name, _literal(value)


def _literal(text: str) -> object:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def _folder(text: str) -> str | None:
    return None if text == "None" else text


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
