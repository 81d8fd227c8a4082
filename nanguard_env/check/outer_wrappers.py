"""The search for a NaN that a wrapper above the user's guard makes."""

import dataclasses

from ..core.guard import guard_of
from ..options import Options
from ..origin import Origin
from ..origin.outer_wrappers import OuterWrappers
from ..replay.rebuild.sources import EnvSource
from .search import Finding, Quota, Search


def findings_above(source: EnvSource, options: Options, seed: int, quota: Quota) -> list[Finding]:
    """The user's guard repairs all that comes from beneath, so what is left was made above it."""
    if (env := source.make_with_guard()) is None:
        return []
    wrappers = OuterWrappers(env)
    guard_of(env).silence()
    quota.renew()
    search = Search(env, dataclasses.replace(options, record_dir=None), seed, quota)
    wrappers.watch()
    try:
        search.run()
    finally:
        wrappers.stop_watching()
        quota.wait_long()
        source.release(env)
    found = [one for one in search.findings if one.fault.kind in ("nan", "inf")][:1]
    for one in found:
        makers = " or by ".join(wrappers.makers(one.fault.field.partition(".")[0]))
        one.origin = Origin("unknown", f"It was made above the guard, by {makers}.")
    return found
