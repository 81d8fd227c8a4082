"""The `nanguard` command. It imports only what the words that it was given need."""

import sys
from collections.abc import Sequence

from . import run


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code. With no `argv`, the process is the command's."""
    ours, script = run.split(list(sys.argv[1:] if argv is None else argv))
    if ours == ["run"]:
        return run.run({}, script, owns_process=argv is None)
    from .arguments import parser

    arguments = parser().parse_args(ours)
    if arguments.run == "run":
        return run.run(vars(arguments), script, owns_process=argv is None)
    from .running import run_command

    return run_command(arguments, owns_process=argv is None)
