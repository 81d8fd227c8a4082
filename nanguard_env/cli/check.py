"""`nanguard check`."""

import os
import sys
from argparse import Namespace
from typing import Any

from ..check.run import Target, run_check
from ..check.search import Quota
from ..incidents import load
from ..origin import Origin
from ..readable import printable
from .output import Output, shortest


def check(arguments: Namespace, output: Output) -> tuple[int, Any]:
    """Search the env, and print what was found."""

    def give_up(origin: Origin) -> None:
        print(printable(f"nanguard: the env hangs. {origin}"), file=sys.stderr, flush=True)
        os._exit(1)

    with output.progress() as progress:
        quota = Quota(arguments.max_steps, arguments.max_seconds, progress, give_up)
        options = {"record_dir": arguments.record_dir}
        target = Target(arguments.env, dict(arguments.arg), arguments.allow_outside)
        result = run_check(target, arguments.seed, quota, options)
    count = len(result.findings)
    found = {0: "no fault", 1: "found a fault"}.get(count, f"found {count} different faults")
    effort = f"{result.steps:,} steps and {result.episodes:,} episodes"
    output.prose(f"{arguments.env}: {found} in {effort}.", "bold red" if count else "bold green")
    for number, finding in enumerate(result.findings, 1):
        output.line()
        output.prose(f"With {finding.strategy}, {finding.fault}.", "bold", f"{number}. ")
        if finding.origin:
            output.origin(finding.origin, "   ")
        if finding.incident:
            output.line(f"   {load(shortest(finding.incident)).command()}")
    output.line()
    rows = [(k, f"{r.low:.4g}", f"{r.high:.4g}", r.outside) for k, r in result.ranges.items()]
    if rows:
        output.table(["field", "lowest", "highest", "steps outside its space"], rows)
        output.line()
    for note in result.notes:
        output.prose(note, "yellow", "- ")
    if result.deterministic:
        output.prose("It is deterministic enough to replay.", indent="- ")
    output.line(f"\nRecommended: {result.recommendation}", "bold")
    return int(not result.ok), {"ok": result.ok, **vars(result)}
