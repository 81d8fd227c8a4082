"""Reading a trace: the source of a faulty element, and what that tells people."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ...faults import FLAGS, Fault, Transition
from ...spaces import leaves
from .. import Origin, OriginKind, unknown
from ..source import NOWHERE, Source
from .labels import UNTRACED, Labels, Traced
from .numbers import numbers_in

Fields = dict[str, tuple[Any, list[Traced]]]
When = Callable[[int], tuple[int | None, str]]
"""Takes a call. Gives its step, if that is in the faulty episode, and such as "at step 3"."""


def traced_fields(labels: Labels, raw: Transition, within: str = "") -> Fields:
    """Each field's value, with the labels that its numbers have now; or those `within` one."""
    fields = {**dict(leaves(raw.observation, "observation")), "reward": raw.reward}
    fields |= {name: getattr(raw, name) for name in FLAGS}
    wanted = ((name, value) for name, value in fields.items() if name.startswith(within))
    return {k: (v, [labels.of(number) for _, number in numbers_in(v)]) for k, v in wanted}


def source_of(fault: Fault, fields: Fields) -> Source | None:
    """That of the faulty element. None, if that element is healthy in these fields."""
    inside = [one for name, one in fields.items() if f"{name}.".startswith(f"{fault.field}.")]
    if not (traced := [one for _, numbers in inside for one in numbers]):
        return UNTRACED
    badness = np.concatenate([one.badness.ravel() for one in traced])
    sources = np.concatenate([one.every_source() for one in traced], axis=None)
    at = _flat_index(fault, [value for value, _ in inside], badness)
    if at is None or at >= badness.size:
        return UNTRACED
    return (sources[at] or UNTRACED) if badness[at] else None


def root_of(last: Source) -> Source:
    """An infinity that is there on purpose, or a large value that is data, is not to blame."""
    chain = list(last.chain())
    if chain[-1].is_large_data:  # nor is what has only scaled it, short of the limit
        chain = chain[: -2 if chain[2:] and np.isfinite(chain[-3].value) else -1]
    return [last, *(one for one in chain if one.kind not in ("constant", "benign"))][-1]


def origin_of(last: Source, when: When, since: str) -> Origin:
    """A stored value is taken for data, which its holder has had `since` some time."""
    source = root_of(last)
    moment = source.made or source.read
    step, time = when(moment.call) if moment else (None, "")
    place = source.element or getattr(source.holder, "name", "")
    kept, then = f" It was kept in {place}." if place else "", ""
    if source is not last and last.made is not None:
        result = "NaN" if np.isnan(last.value) else f"{last.value:g}"
        then = f" `{last.site.text}` on line {last.site.line} turned it into {result}."
    known: dict[str, Any] = {"step": step, "inputs": source.inputs}
    if source.holder:
        known |= {"attribute": source.holder.name, "index": source.index}
    kind: OriginKind
    if source.kind == "stored":
        kind, explanation = "data", f"{place} already held it {since}.{then}"
        explanation += " This is the line that read it." if moment else ""
    elif source.kind == "data":
        loaded = f"`{source.site.text}` loaded it {time}"
        kind, explanation = "data", f"It was in the data: {loaded}.{kept}{then}"
    elif source.made is None or source.kind == "unknown":
        why = f"{source.why or UNTRACED.why}{kept}{then}"
        return dataclasses.replace(unknown(why), **known)
    else:
        kind = "operation" if source.kind == "operation" else "constant"
        verb = "gave" if kind == "operation" else "is the constant"
        explanation = f"`{source.site.text}` {verb} {source.value:g} {time}.{kept}{then}"
    site = moment.site if moment else NOWHERE
    return site.origin(kind, explanation, operation=site.text or None, **known)


def _flat_index(fault: Fault, inside: list[Any], badness: np.ndarray) -> int | None:
    """Where the faulty element is among all the numbers of its field."""
    try:
        shape = np.shape(inside[0] if len(inside) == 1 else inside)
        return int(np.ravel_multi_index(fault.index or (0,), shape or (1,)))
    except (ValueError, TypeError, RuntimeError):  # the field is ragged, or not in its shape
        bad = np.flatnonzero(badness)
        return int(bad[0]) if len(bad) == 1 else None
