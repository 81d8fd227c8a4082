"""One HTML page about a folder of incidents, with a plot of each."""

import base64
import io
import itertools
from collections import Counter
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ...faults import Fault, element_name
from ...incidents import Incident, read_folder, without_message
from ...options import Directory
from ...readable import printable
from ...spaces import leaves
from ...values import as_numbers, number_or_nan

MAX_PLOTTED = 200
_MAX_LINES = 8
_RED = "#c62828"

Lines = dict[str, np.ndarray]


def write_report(directory: Directory, out: Directory) -> tuple[int, int]:
    """Write one HTML page, with no env code run. Counts the incidents, and unreadable files."""
    cards: list[dict[str, Any]] = []
    unreadable = []
    for found in read_folder(directory):
        if isinstance(found, str):
            unreadable.append(found)
            continue
        plot = _plot(found) if len(cards) < MAX_PLOTTED else None
        shown = ("env_name", "time", "episode", "response", "origin")
        faults = list(map(without_message, found.faults))  # people pass the page on
        card = {"fault": faults[0], "faults": faults, **{k: getattr(found, k) for k in shown}}
        cards.append({**card, "path": found.path, "command": found.command(), "plot": plot})
    cards.sort(key=lambda card: card["time"])
    counts = Counter((card["fault"].kind, card["fault"].field) for card in cards)
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, finalize=lambda v: printable(str(v)))
    tables = {"cards": cards, "counts": counts.most_common(), "unreadable": unreadable}
    page = environment.from_string(template).render(directory=directory, **tables)
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    Path(out).write_text(page, encoding="utf-8")
    return len(cards), len(unreadable)


def _panels(incident: Incident) -> tuple[str, np.ndarray, dict[str, Lines]]:
    """The x axis's label and values, and the lines of each panel by its title."""
    if incident.history:
        history = dict(incident.history)
        return "update", history.pop("update"), {k: {k: v} for k, v in history.items()}
    fault, recent = incident.fault, incident.recent
    panels: dict[str, Lines] = {}
    observed = _lines([step.observation for step in recent], "observation", fault)
    if fault.element in observed:
        panels[fault.element] = {fault.element: observed[fault.element]}
    else:
        panels["observation"] = dict(list(observed.items())[:_MAX_LINES])
    acted = _lines([step.action for step in recent], "action", fault)
    chosen = [fault.element] if fault.element in acted else list(acted)[:_MAX_LINES]
    panels["action"] = {name: acted[name] for name in chosen}
    rewards = [np.nan if step.step == 0 else number_or_nan(step.reward) for step in recent]
    panels["reward"] = {"reward": np.array(rewards)}
    return "step", np.array([step.step for step in recent]), panels


def _lines(values: list[Any], root: str, wanted: Fault) -> Lines:
    """The first elements of each field over time, and the wanted fault's element."""
    lines: Lines = {}
    for at, value in enumerate(values):
        for name, leaf in leaves(value, root):
            array = as_numbers(leaf)
            if array is None:
                continue
            indices: list[Any] = list(itertools.islice(np.ndindex(array.shape), _MAX_LINES))
            if wanted.field == name and wanted.index and len(wanted.index) == array.ndim:
                indices += [wanted.index] if np.less(wanted.index, array.shape).all() else []
            for index in indices:
                element = element_name(name, index)
                lines.setdefault(element, np.full(len(values), np.nan))[at] = array[index]
    return lines


def _plot(incident: Incident) -> str | None:
    """A PNG, in base64."""
    label, x, panels = _panels(incident)
    if not len(x):
        return None
    figure = Figure(figsize=(10, 2.4), dpi=110)
    figure.subplots_adjust(left=0.07, right=0.99, bottom=0.2, top=0.83, wspace=0.28)
    rows = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, lines) in zip(rows, panels.items(), strict=True):
        drawn = [np.where(np.abs(y) < 1e100, y, np.nan) for y in lines.values()]
        for y in drawn:
            axes.plot(x, y, ".-", linewidth=1, markersize=3)
        if drawn and np.nan_to_num(np.abs(drawn)).max() > 1e6:
            axes.set_yscale("symlog")
            axes.yaxis.get_major_locator().set_params(numticks=6)
        axes.axvline(x[-1], color=_RED, linestyle="--", linewidth=1.2)
        top = {"xycoords": ("data", "axes fraction"), "ha": "right", "color": _RED}
        axes.annotate("fault", (x[-1], 1.02), **top)
        axes.set_title(printable(title)[:40], loc="left", fontsize=10, pad=12, parse_math=False)
        axes.set_xlabel(label, fontsize=9)
        axes.set_xlim(x[0] - 0.5, x[-1] + max(0.5, (x[-1] - x[0]) / 30))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    image = io.BytesIO()
    figure.savefig(image, format="png", metadata={"Software": None})
    return base64.b64encode(image.getvalue()).decode()
