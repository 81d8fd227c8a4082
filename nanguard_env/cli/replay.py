"""`nanguard replay`, for one incident or a folder of them."""

import io
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from ..errors import NanGuardError
from ..incidents import Incident, load, read_folder
from ..replay.isolation import isolated
from ..replay.player import Progress
from ..replay.render import render
from ..replay.run import Replay
from ..replay.shield import outside
from ..replay.verdict import ReplayResult, impossible
from .output import Output, require_report_extra, shortest

_NAMED_FILES = 3


def replay(arguments: Namespace, output: Output) -> tuple[int, Any]:
    """`nanguard replay`."""
    if Path(arguments.file).is_dir():
        return _replay_folder(arguments, output)
    incident, gif, frames = load(arguments.file), io.BytesIO(), 0
    if arguments.render:
        require_report_extra("PIL")
    with isolated(arguments.allow_outside):
        with output.progress() as progress:
            run = _replay_of(incident, arguments, progress)
            result = run.run(locate=True)
        print_replay(result, output)
        if arguments.render and result.outcome != "impossible":
            try:
                frames = render(run, gif)
            except NanGuardError as error:  # the verdict, and so the exit code, stands
                print(f"nanguard: {error}", file=sys.stderr)
        if arguments.pdb and not (run.locator and run.locator.debug()):
            output.line("There is no frame for --pdb to stop in.", "yellow")
        del run  # and the env with it, while that is shielded
    if frames:
        outside(lambda: Path(arguments.render).write_bytes(gif.getvalue()))
        output.line(f"Wrote {frames} frames to {arguments.render}.")
    return int(not result.reproduced), _as_data(result)


def print_replay(result: ReplayResult, output: Output) -> None:
    """Print a replay's verdict and origin."""
    output.prose(result.message, "bold green" if result.reproduced else "bold yellow")
    if result.origin:
        output.origin(result.origin)


def _replay_of(incident: Incident, arguments: Namespace, progress: Progress) -> Replay:
    return Replay(incident, arguments.env, dict(arguments.arg), progress, arguments.allow_outside)


def _replay_folder(arguments: Namespace, output: Output) -> tuple[int, Any]:
    if arguments.pdb or arguments.render:
        raise NanGuardError("--pdb and --render take one incident, not a folder.")
    groups: dict[object, list[tuple[str, ReplayResult]]] = {}
    unreadable = []
    with output.progress() as progress:
        for found in read_folder(arguments.file):
            if isinstance(found, str):
                unreadable.append(found)
                continue
            try:
                with isolated(arguments.allow_outside):
                    result = _replay_of(found, arguments, progress).run(locate=True)
            except NanGuardError as error:  # one incident's trouble must not hide the others
                result = impossible(str(error))
            groups.setdefault(_cause(found, result), []).append((shortest(found.path), result))
    if not groups:
        raise NanGuardError(" ".join([f"No incidents in {arguments.file}.", *unreadable]))

    ordered, total = sorted(groups.values(), key=len, reverse=True), sum(map(len, groups.values()))
    for group in ordered:
        output.line(f"{len(group)} of {total} incidents, such as this one:", "bold")
        print_replay(group[0][1], output)
        for path, _ in group[:_NAMED_FILES]:
            output.line(f"  {path}", "dim")
        output.line(f"  and {len(group) - _NAMED_FILES} more\n" if group[_NAMED_FILES:] else "")
    for message in unreadable:
        output.line(message, "yellow")
    reproduced = all(group[0][1].reproduced for group in ordered) and not unreadable
    data = [{**_as_data(group[0][1]), "incidents": [p for p, _ in group]} for group in ordered]
    return int(not reproduced), {"reproduced": reproduced, "groups": data, "unreadable": unreadable}


def _cause(incident: Incident, result: ReplayResult) -> tuple[object, ...]:
    """What incidents of one group share."""
    origin = result.origin
    if origin and origin.file:
        return result.outcome, origin.file, origin.line
    reason = result.message if result.outcome == "impossible" else None
    return result.outcome, incident.env_name, incident.kind, incident.field, reason


def _as_data(result: ReplayResult) -> dict[str, Any]:
    return {"reproduced": result.reproduced, **vars(result)}
