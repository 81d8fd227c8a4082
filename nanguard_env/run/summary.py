"""The one summary that ends a `nanguard run`."""

from collections.abc import Iterable
from typing import Any

from ..ledger import Tables
from ..readable import printable

_NOTHING = (
    "nanguard_env summary: found no env and no learner, so nothing was guarded. It finds those of "
    "Gymnasium, PettingZoo, SB3, RLlib, Isaac Lab, mjlab, rsl_rl and torch, once they are stepped."
)
_NOT_CAPPED = "--max-log-std had no effect, since no learner had a log_std that the guard knows."
_MAX_LINES = 10  # of each kind


def summary(tables: Tables, settings: dict[str, Any]) -> str:
    """What was guarded, what could not be, and each bug with its origin."""
    envs = {name: count for name, count in tables.get("envs", {}).items() if count > 0}
    idle = [name for name in envs if name not in tables.get("stepped", ())]
    envs = {name: count for name, count in envs.items() if name not in idle}
    learners, unguarded = tables.get("learners", {}), tables.get("unguarded", {})
    if not (envs or idle or learners or unguarded or tables.get("counts")):
        return _NOTHING
    named = ", ".join(name if n == 1 else f"{name} ({n:,})" for name, n in envs.items())
    lines = [
        f"Guarded envs: {named or 'none'}.",
        f"Guarded learners: {', '.join(learners) or 'none'}.",
        *([f"Only reset, and never stepped: {', '.join(idle)}."] if idle else []),
        *_few(f"Not guarded: {name}. {reason}" for name, reason in unguarded.items()),
        *_few(tables.get("advice", {})),
    ]
    if settings["learner"].get("max_log_std") is not None and "capped" not in tables:
        lines.append(_NOT_CAPPED)
    lines += _few(f"Cause in {name}: {cause}" for cause, name in tables.get("causes", {}).items())
    lines += _few(tables.get("deaths", ()))
    head = "nanguard_env summary: no faults in what was guarded."
    if not (envs or idle or learners):
        head = "nanguard_env summary: nothing was guarded."
    elif tables.get("deaths"):
        head = "nanguard_env summary: the run died of bad numbers."
    elif tables.get("causes"):
        head = "nanguard_env summary: a learner has gone wrong."
    if tables.get("counts"):
        head, bugs = _faults(tables, head)
        lines += bugs
    return printable("\n  ".join([head, *lines]))


def _faults(tables: Tables, head: str) -> tuple[str, list[str]]:
    from pathlib import Path  # a healthy run does not wait for these

    from ..incidents.command import list_command
    from ..recovery import summary as wording

    places = tables.get("places", {})
    parts = [{**tables["counts"], "by_kind": tables.get("kinds"), "places": places}]
    parts += [{"listing": list_command(Path(folder))} for folder in tables.get("folders", ())]
    lost = (f"No origin was found for {bug}." for bug, place in places.items() if not place)
    head = wording.counted(parts) or head + wording.incidents(parts)
    return head, [*wording.origins(parts), *_few(lost)]


def _few(lines: Iterable[str]) -> list[str]:
    listed = list(lines)
    more = [f"And {len(listed) - _MAX_LINES} more like that."] if listed[_MAX_LINES:] else []
    return listed[:_MAX_LINES] + more
