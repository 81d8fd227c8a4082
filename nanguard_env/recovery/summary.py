"""The summary that ends a run with faults. What is still owed is told when the process exits."""

import multiprocessing.util
import os
import sys
from collections import Counter

from .. import ledger
from ..errors import chosen_action
from ..readable import printable
from .counts import Stats

_MAX_ORIGINS = 10
_DONE = {"bridged": "steps bridged", "cut": "episodes cut short", "retried": "resets retried"}
_DONE |= {"outliers": "outliers handed on", "skipped": "updates skipped"}
_owed: dict[int, dict[int, Stats]] = {}  # by process, since a forked one inherits this


def owe(figures: Stats) -> None:
    """Have the next summary take in these figures, as they are by then.

    Beside counts, they may have the "places" of bugs' origins, and a "listing" command.
    """
    if os.getpid() not in _owed:
        multiprocessing.util.Finalize(None, tell, exitpriority=0)  # atexit misses forked workers
    _owed.setdefault(os.getpid(), {})[id(figures)] = figures


def forget(figures: Stats) -> bool:
    """Leave these figures out after all. Returns whether they were owed."""
    return _owed.get(os.getpid(), {}).pop(id(figures), None) is not None


def tell(*more: Stats) -> None:
    """Print what is owed. It is no warning, so that it cannot fail a run that has ended well.

    Under `nanguard run` it prints nothing, as the command has one summary for all processes.
    """
    owed = _owed.get(os.getpid(), {})
    text = _describe([*owed.values(), *more])
    owed.clear()
    if text and sys.stderr and chosen_action(text) != "ignore" and not ledger.has_reader():
        print(text, file=sys.stderr)


def _describe(parts: list[Stats]) -> str:
    if not any(_summed(parts, key) for key in _DONE):  # its first fault has raised, and so is told
        return ""
    return printable("\n".join([counted(parts), *(f"  {line}" for line in origins(parts))]))


def counted(parts: list[Stats]) -> str:
    """The first line of a summary. It is empty if they have counted nothing."""
    done = [f"{name}: {n:,}" for key, name in _DONE.items() if (n := _summed(parts, key))]
    kinds: Counter[str] = sum((Counter(one.get("by_kind")) for one in parts), Counter())
    if kinds:
        done.insert(0, f"env faults: {_summed(parts, 'faults'):,} ({', '.join(kinds)})")
    if not done:
        return ""
    where = " of a worker" if multiprocessing.parent_process() else ""
    text = f"nanguard_env summary{where}: {'; '.join(done)}."
    if _summed(parts, "cut"):
        text += " Returns and scores that hold cut episodes do not compare with others."
    return text + incidents(parts)


def incidents(parts: list[Stats]) -> str:
    """The sentences that lead to them, each after a space."""
    written = _summed(parts, "incidents")
    text = f" Incidents written: {written:,}." if written else ""
    if commands := dict.fromkeys(one["listing"] for one in parts if "listing" in one):
        text += f" See {'them' if written else 'the incidents'} with `{'` and `'.join(commands)}`."
    return text


def _summed(parts: list[Stats], key: str) -> int:
    return sum(one.get(key, 0) for one in parts)


def origins(parts: list[Stats]) -> list[str]:
    """A line for each, with the bugs that it is the origin of."""
    bugs: dict[str, list[str]] = {}
    for one in parts:
        for bug, place in one.get("places", {}).items():
            if place and bug not in bugs.setdefault(place, []):
                bugs[place].append(bug)
    lines = [f"Origin of {_listed(names)}: {place}" for place, names in bugs.items()]
    return lines[:_MAX_ORIGINS]


def _listed(names: list[str]) -> str:
    return " and ".join(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} more"
