"""The commands that only read incident files."""

import textwrap
from argparse import Namespace
from collections import Counter
from pathlib import Path
from typing import Any

from ..errors import NanGuardError
from ..incidents import Incident, Step, format, load, read_folder
from ..origin.python.numbers import show as show_value
from ..spaces import leaves
from .output import Output, require_report_extra, shortest

_SHOWN_STEPS = 8


def list_incidents(arguments: Namespace, output: Output) -> tuple[int, Any]:
    """`nanguard list`."""
    summaries, unreadable = [], []
    for found in read_folder(arguments.directory):
        if isinstance(found, str):
            unreadable.append(found)
        else:
            summaries.append((_summary(found), f"{_title(found)}: {found.fault}"))
    summaries.sort(key=lambda pair: pair[0]["time"])
    for summary, what in summaries:
        output.line(shortest(summary["path"]), "cyan")
        output.prose(f"{what} ({summary['response']})", indent="    ")
    for message in unreadable:
        output.line(message, "yellow")
    counts = Counter((summary["kind"], summary["field"]) for summary, _ in summaries)
    if counts:
        output.line()
        output.table(["kind", "field", "incidents"], [(*k, n) for k, n in counts.most_common()])
    else:
        output.line(f"No incidents in {arguments.directory}.")
    return 0, {"incidents": [summary for summary, _ in summaries], "unreadable": unreadable}


def show(arguments: Namespace, output: Output) -> tuple[int, Any]:
    """`nanguard show`."""
    incident = load(arguments.file)
    for fault in incident.faults:
        output.prose(f"{_title(incident)}: {fault}", "bold red")
    if incident.origin:
        output.origin(incident.origin)
    output.prose(incident.advice)
    episode = f"Episode {incident.episode}, " if incident.episode else ""
    time = incident.time[:19].replace("T", " ")
    output.line(f"{episode}{time} UTC. Response: {incident.response}.")
    if incident.total_steps:
        output.line(f"The guard had seen {incident.total_steps:,} steps.")
    output.prose(", ".join(f"{k} {v}" for k, v in incident.versions.items()), "dim")
    if incident.withheld:
        lacks = ", ".join(incident.withheld[:_SHOWN_STEPS])
        output.prose(f"Text that stayed on the machine that recorded it: {lacks}.", "yellow")
    output.line()
    transition = ("action", "env_action", "observation", "reward", "terminated", "truncated")
    if incident.history:
        columns = [values[-_SHOWN_STEPS:] for values in incident.history.values()]
        rows = ([f"{value:.6g}" for value in row] for row in zip(*columns, strict=True))
        output.table(incident.history, rows)
    else:
        for root in transition:
            for name, value in leaves(getattr(incident, root), root):
                output.prose(show_value(value), indent=f"{name} = ")
        output.line()
        output.table(Step._fields, map(_step_row, incident.recent[-_SHOWN_STEPS:]))
        if not incident.command().startswith("nanguard show"):
            output.line(f"\nNext: {incident.command()}")
    details = [*transition, "faults", "recent", "history", "options", "versions", "origin"]
    details += ["advice"]
    return 0, {**_summary(incident), **{name: getattr(incident, name) for name in details}}


def export(arguments: Namespace, output: Output) -> tuple[int, Any]:
    """`nanguard export`."""
    incident, out = load(arguments.file), Path(arguments.out)
    out = out / Path(arguments.file).name if out.is_dir() else out
    if incident.withheld:
        raise NanGuardError(
            f"This machine does not have the text of {arguments.file} ({incident.withheld[0]}). "
            "Export it on the machine that recorded it, as the user who did."
        )
    if out.exists() and out.samefile(arguments.file):
        raise NanGuardError(f"{out} is the incident itself. Give the whole file another name.")
    data = format.whole_file(incident)
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(data)
    output.line(f"Wrote {out}. It may hold secrets, such as the env's arguments.")
    return 0, {"out": out}


def report(arguments: Namespace, output: Output) -> tuple[int, Any]:
    """`nanguard report`."""
    require_report_extra("matplotlib", "jinja2")
    from .report.page import write_report

    incidents, unreadable = write_report(arguments.directory, arguments.out)
    skipped = f" ({unreadable} unreadable)" if unreadable else ""
    output.line(f"Wrote {arguments.out}. Incidents: {incidents}{skipped}.")
    return 0, {"out": arguments.out, "incidents": incidents, "unreadable": unreadable}


def _summary(incident: Incident) -> dict[str, Any]:
    names = ("path", "time", "kind", "field", "index", "step", "episode", "agent", "sub_env")
    summary = {name: getattr(incident, name) for name in (*names, "total_steps", "response")}
    return {**summary, "env": incident.env_name, "learner": incident.learner}


def _title(incident: Incident) -> str:
    """The learners of a sweep have one name, and differ in their settings."""
    details = ", ".join(f"{name} {_number(value)}" for name, value in incident.learner.items())
    return f"{incident.env_name} ({details})" if details else incident.env_name


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4g}"


def _step_row(step: Step) -> list[object]:
    action, seen, reward = map(_brief, step[1:])
    return [step.step, action, seen, reward] if step.step else [0, "(reset)", seen, ""]


def _brief(value: object) -> str:
    text = " ".join(show_value(leaf, 3) for _, leaf in leaves(value, ""))
    return textwrap.shorten(text, 60, placeholder=" ...")
