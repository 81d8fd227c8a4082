"""Whether values past `max_magnitude` are the env's usual size, or a blow-up."""

import dataclasses

from ..faults import allowing_limit, roomy_limit
from ..options import FLOAT32_MAX, Options
from ..replay.rebuild.sources import EnvSource
from .review import Range
from .search import Finding, Quota, Search
from .survey import Survey

_JUMP = 1000  # times the largest value within the limit, from which a value is a spike or a blow-up


def healthy_limits(
    first: Survey, source: EnvSource, options: Options, seed: int, quota: Quota
) -> dict[str, float]:
    """A limit for each field that was too large, if a search with no limit finds it steady."""
    fields = [finding.fault.field for finding in first.findings if allowing_limit(finding.fault)]
    if not fields:
        return {}
    quota.renew()
    with source.looked_at() as env:
        unlimited = dataclasses.replace(options, max_magnitude=FLOAT32_MAX, record_dir=None)
        second = Search(env, unlimited, seed, quota)
        second.run()
    quota.wait_long()
    faulty = {finding.fault.field for finding in second.findings}
    before, after = first.ranges, second.ranges.finish()
    return {
        name: roomy_limit(_size(after[name]))
        for name in fields
        if name in after and name not in faulty and _is_steady(before.get(name), after[name])
    }


def review_magnitudes(findings: list[Finding], limits: dict[str, float]) -> list[str]:
    """A note on each field that was too large."""
    notes = []
    for fault in (finding.fault for finding in findings):
        if fault.kind == "magnitude" and fault.field in limits:
            notes.append(
                f"{fault.field} passes max_magnitude, but with no limit it stayed under "
                f"{limits[fault.field] / 10:g}. The recommended call therefore raises its limit."
            )
        elif allowing_limit(fault):  # any limit that these values suggest is of the blow-up
            notes.append(
                f"{fault.field} jumps or grows past max_magnitude, which looks like a bug."
            )
    return notes


def _is_steady(within: Range | None, unlimited: Range) -> bool:
    return _size(unlimited) > 0 and (within is None or _size(unlimited) <= _JUMP * _size(within))


def _size(span: Range) -> float:
    return max(-span.low, span.high)
