"""`check`: search for an env's faults before training does."""

import contextlib
import dataclasses
import tempfile
from typing import Any

import numpy as np

from ...incidents.format import load
from ...incidents.recording import Recording
from ...options import Directory, Options, positive
from ...spaces.bounds import is_unbounded
from ...spaces.fields import boxes
from ...stack import has_time_limit
from ..envs.sources import EnvSource, source_for
from ..player import Player, isolated
from ..replay.run import Progress, Replay
from .drivers import EnvDriver
from .review import Range, review_actions, review_ranges
from .search import Budget, Finding, Search


@dataclasses.dataclass
class CheckResult:
    """What `check` found, and the call of `guard` that it recommends."""

    findings: list[Finding]
    notes: list[str]
    """What is no fault, but worth knowing."""
    ranges: dict[str, Range]
    deterministic: bool
    steps: int
    episodes: int
    recommendation: str

    @property
    def ok(self) -> bool:
        """Whether it found no fault."""
        return not self.findings


def check(
    env: object,
    *,
    seed: int = 0,
    max_steps: int = 100_000,
    max_seconds: float = 10.0,
    record_dir: Directory | None = "nanguard_incidents",
    **options: Any,
) -> CheckResult:
    """Review an env, a factory or a name, and search for faults. Other options are `guard`'s.

    >>> check("CartPole-v1", max_steps=500).ok
    True
    """
    return run_check(env, seed, max_steps, max_seconds, {**options, "record_dir": record_dir})


def run_check(
    target: object,
    seed: int,
    max_steps: int,
    max_seconds: float,
    given: dict[str, Any],
    progress: Progress | None = None,
) -> CheckResult:
    """`check`, with a way to show progress. `given` holds the options for the guard."""
    budget = Budget(
        positive("max_steps", max_steps), positive("max_seconds", max_seconds), progress
    )
    keeps_files = Options.from_keywords(given).record_dir is not None
    with isolated(), contextlib.ExitStack() as stack:
        source = source_for(target, seed)
        env = source.make()
        stack.callback(source.release, env)
        given = {**source.guard_options, **given}
        options = Options.from_keywords({**given, "normalize_actions": False})
        if not keeps_files:  # an origin is found by replaying a file
            options.record_dir = stack.enter_context(tempfile.TemporaryDirectory())
        search = Search(env, options, seed, budget)
        recipe = search.guard.recipe
        if isinstance(target, str):
            recipe.named_as(target)
        if recipe.kwargs is None and source.uses_defaults:
            recipe.built_with(*source.arguments)
        sample = search.sample()
        search.run()
        deterministic = isinstance(sample, Recording) and _replays(source, sample)
        for finding in search.findings:
            if finding.incident is not None:
                finding.origin = Replay(load(finding.incident), source).run(locate=True).origin
            finding.incident = finding.incident if keeps_files else None

    ranges = search.ranges.finish()
    actions = [search.driver.spaces(agent)[1] for agent in search.driver.agents]
    notes = list(dict.fromkeys(note for space in actions for note in review_actions(space)))
    endless = search.longest_unfinished > search.longest_finished and not has_time_limit(env)
    if endless:
        notes.append(
            f"There seems to be no time limit: an episode was still running after "
            f"{search.longest_unfinished:,} steps. Until one ends, trainers report a NaN mean return."
        )
    notes += review_ranges(ranges)
    if not deterministic:
        notes.append(
            "The same actions and generator states gave other values, so incidents will not "
            "replay. Draw all randomness from a NumPy Generator that the env keeps, such as "
            "self.np_random, and do not read the clock."
        )
    unbounded = any(is_unbounded(box) for space in actions for *_, box in boxes(space, "action"))
    call = _recommend(
        given, search, ranges, endless and type(search.driver) is EnvDriver, unbounded
    )
    stats = search.guard.stats()
    return CheckResult(
        search.findings, notes, ranges, deterministic, stats["steps"], stats["episodes"], call
    )


def _replays(source: EnvSource, recording: Recording) -> bool:
    with Player(source, recording) as player:
        return all(played.matches for played in player.play(recording[:]))


def _recommend(
    given: dict[str, Any], search: Search, ranges: dict[str, Range], endless: bool, unbounded: bool
) -> str:
    defaults, chosen = Options().pick(), Options.from_keywords(given).pick()
    options = {k: v for k, v in chosen.items() if v != defaults[k] and k != "record_dir"}
    if unbounded:
        options.setdefault("action_bounds", "auto")
    for finding in search.findings:
        fault, origin = finding.fault, finding.origin
        # An infinity that the env writes on purpose means something, such as "nothing in range".
        if fault.kind == "inf" and origin and origin.kind == "constant" and fault.field in ranges:
            seen, negative = ranges[fault.field], fault.detail.startswith("-")
            value = float(f"{(seen.low if negative else seen.high):.3g}")
            fill = options.setdefault("fill", {}).setdefault(fault.field, {})
            fill["neginf" if negative else "posinf"] = value
    if search.errors:
        options.update(Options(recover_from=search.errors).pick("recover_from"))
    if options.get("action_bounds") == "auto":
        options["action_bounds"] = _bounds_in_use(search)
    subject = "gym.wrappers.TimeLimit(env, 1000)" if endless else "env"
    return f"ng.guard({', '.join([subject, *(f'{k}={v!r}' for k, v in options.items())])})"


def _bounds_in_use(search: Search) -> Any:
    """What "auto" chose, spelled out so that the user can edit it."""
    bounds: dict[str, Any] = {}
    for agent in search.driver.agents:
        declared, guarded = (boxes(space, "action") for space in search.driver.spaces(agent)[1:])
        for (name, _, own), (*_, box) in zip(declared, guarded, strict=True):
            if is_unbounded(own):
                sides = (
                    np.unique(side) if np.ptp(side) == 0 else side for side in (box.low, box.high)
                )
                bounds[name] = tuple(
                    side.item() if side.size == 1 else side.tolist() for side in sides
                )
    return bounds.get("action", bounds)
