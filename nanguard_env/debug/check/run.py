"""`check`: search for an env's faults before training does."""

import contextlib
import dataclasses
import tempfile
from typing import Any

import numpy as np

from ...incidents import Recording, load
from ...options import Directory, Options
from ...spaces import boxes, is_unbounded
from ...stack import has_time_limit
from ..envs.sources import EnvSource, source_for
from ..player import Player, isolated
from ..replay.run import Replay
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
    return run_check(
        env, seed, Budget(max_steps, max_seconds), {**options, "record_dir": record_dir}
    )


def run_check(target: object, seed: int, budget: Budget, given: dict[str, Any]) -> CheckResult:
    """`check`, with a budget that may show progress. `given` holds the options for the guard."""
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
    actions = (search.driver.spaces(agent)[1] for agent in search.driver.agents)
    notes = list(dict.fromkeys(note for space in actions for note in review_actions(space)))
    unfinished = search.longest_unfinished
    if endless := unfinished > search.longest_finished and not has_time_limit(env):
        notes.append(
            f"There seems to be no time limit: an episode was still running after {unfinished:,} "
            "steps. Until one ends, trainers report a NaN mean return."
        )
    notes += review_ranges(ranges)
    if not deterministic:
        notes.append(
            "The same actions and generator states gave other values, so incidents will not "
            "replay. Draw all randomness from a NumPy Generator that the env keeps, such as "
            "self.np_random, and do not read the clock."
        )
    call = _recommend(given, search, ranges, endless and type(search.driver) is EnvDriver)
    steps, episodes = (search.guard.stats()[name] for name in ("steps", "episodes"))
    return CheckResult(search.findings, notes, ranges, deterministic, steps, episodes, call)


def _replays(source: EnvSource, recording: Recording) -> bool:
    with Player(source, recording) as player:
        return all(played.matches for played in player.play(recording[:]))


def _recommend(given: dict, search: Search, ranges: dict[str, Range], endless: bool) -> str:
    defaults, chosen = Options().pick(), Options.from_keywords(given).pick()
    options = {k: v for k, v in chosen.items() if v != defaults[k] and k != "record_dir"}
    if bounds := _bounds_in_use(search):
        options.setdefault("action_bounds", bounds)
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
    subject = "gym.wrappers.TimeLimit(env, 1000)" if endless else "env"
    return f"ng.guard({', '.join([subject, *(f'{k}={v!r}' for k, v in options.items())])})"


def _bounds_in_use(search: Search) -> Any:
    """What "auto" chose, spelled out so that the user can edit it."""
    bounds: dict[str, Any] = {}
    for agent in search.driver.agents:
        declared, guarded = (boxes(space, "action") for space in search.driver.spaces(agent)[1:])
        for (name, _, own), (*_, box) in zip(declared, guarded, strict=True):
            if is_unbounded(own):
                sides = box.low, box.high
                bounds[name] = tuple((v if np.ptp(v) else v.flat[0]).tolist() for v in sides)
    return bounds.get("action", bounds)
