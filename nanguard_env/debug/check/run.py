"""`check`: search for an env's faults before training does."""

import contextlib
import dataclasses
import tempfile
from typing import Any

import numpy as np

from ...core.batch import BatchGuard
from ...errors import NanGuardError
from ...incidents import Recipe, Recording, load
from ...options import Directory, Options, with_limits
from ...spaces import boxes, is_unbounded
from ...stack import has_time_limit, is_batch, is_simulator
from ..envs.sources import EnvSource, source_for
from ..isolation import isolated
from ..player import Player
from ..replay.run import Replay
from .batches import options_for_batch, review_batch
from .drivers import EnvDriver
from .magnitudes import healthy_limits, review_magnitudes
from .review import Range, review_actions, review_api, review_ranges
from .search import Budget, Finding, Search
from .wrappers import findings_above


@dataclasses.dataclass
class CheckResult:
    """What `check` found, and the call of `guard` that it recommends."""

    findings: list[Finding]
    notes: list[str]
    """What is no fault, but worth knowing."""
    ranges: dict[str, Range]
    deterministic: bool
    """Whether its incidents will replay. Those of a batch never do."""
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
    """Review an env, a batch, a factory or a name, and search for faults, with `guard`'s options.

    >>> check("CartPole-v1", max_steps=500).ok
    True
    """
    return run_check(
        env, seed, Budget(max_steps, max_seconds), {**options, "record_dir": record_dir}
    )


def run_check(
    target: object,
    seed: int,
    budget: Budget,
    given: dict[str, Any],
    arguments: dict[str, Any] | None = None,
) -> CheckResult:
    """`check`, with a budget that may show progress. `given` is for the guard, not the env."""
    keeps_files = Options.from_keywords(given).record_dir is not None
    search, deterministic, notes, limits = None, None, [], {}
    with isolated(), contextlib.ExitStack() as stack, budget.watchdog.watching():
        budget.wait_long()
        source = source_for(target, seed, arguments)
        source.takes_batches = True
        env = source.make()
        stack.callback(source.release, env)
        given = {**source.guard_options, **given}
        options = Options.from_keywords(
            {**given, "normalize_actions": False, "annotate_info": True}
        )
        if options.on_outlier == "warn":  # that is no fault, and the ranges show it
            options.on_outlier = "ignore"
        if not keeps_files:  # an origin is found by replaying a file
            options.record_dir = stack.enter_context(tempfile.TemporaryDirectory())
        if is_batch(env):
            options = options_for_batch(env, options)
        search = Search(env, options, seed, budget)
        _complete(search.guard.recipe, target, source)
        if is_batch(env):  # which does not replay
            search.run()
            notes += review_batch(search)
        else:
            sample, has_stepped = search.sample(), bool(search.healthy_steps)
            search.run()
            budget.wait_long()
            notes += review_api(env, [finding.fault for finding in search.findings])
            if has_stepped:
                deterministic = isinstance(sample, Recording) and _replays(source, sample)
            limits = healthy_limits(search, source, options, seed, budget)
            for finding in search.findings:
                if finding.incident is not None:
                    again = Replay(load(finding.incident), source, progress=budget.report)
                    finding.origin = again.run(locate=True).origin
            notes += search.add_unseen()
            search.findings += findings_above(source, options, seed, budget)
    if search is None:
        raise NanGuardError(f"Building the env did not end. {budget.watchdog.origin}")
    if budget.watchdog.origin:
        search.add_hang(budget.watchdog.origin)
    for finding in search.findings:
        finding.incident = finding.incident if keeps_files else None

    ranges = search.ranges.finish()
    agents = [] if is_simulator(env) else search.driver.agents  # its actions are left as they are
    actions = (search.driver.spaces(agent)[1] for agent in agents)
    notes += list(dict.fromkeys(note for space in actions for note in review_actions(space)))
    unfinished = search.longest_unfinished
    if endless := unfinished > search.longest_finished and not (
        has_time_limit(env) or is_batch(env)
    ):
        notes.append(
            f"There seems to be no time limit: an episode was still running after {unfinished:,} "
            "steps. Until one ends, trainers report a NaN mean return."
        )
    notes += review_ranges(ranges, search.ranges.largest) + list(search.ranges.notes.values())
    notes += review_magnitudes(search.findings, limits)
    if not search.healthy_steps:
        notes.append("No step came out healthy, so nothing more is known about this env.")
    elif deterministic is False:
        notes.append(
            "The same actions and generator states gave other values, so incidents will not "
            "replay. Draw all randomness from a NumPy Generator that the env keeps, such as "
            "self.np_random, and do not read the clock."
        )
    given = with_limits(given, limits)
    call = _recommend(given, search, ranges, endless and type(search.driver) is EnvDriver)
    steps, episodes = (search.guard.stats()[name] for name in ("steps", "episodes"))
    steps = getattr(search.driver, "steps", steps)  # those of a batch as a whole
    return CheckResult(search.findings, notes, ranges, bool(deterministic), steps, episodes, call)


def _complete(recipe: Recipe, target: object, source: EnvSource) -> None:
    """Tell the incidents what we know of how the env was made."""
    if isinstance(target, str):
        recipe.named_as(target, source.keywords)
    if source.uses_defaults and not recipe.id and not recipe.args:
        recipe.built_with(**source.keywords)


def _replays(source: EnvSource, recording: Recording) -> bool:
    with Player(source, recording) as player:
        return all(played.matches for played in player.play(recording[:]))


def _recommend(given: dict, search: Search, ranges: dict[str, Range], endless: bool) -> str:
    defaults, chosen = Options().pick(), Options.from_keywords(given).pick()
    options = {k: v for k, v in chosen.items() if v != defaults[k] and k != "record_dir"}
    if not is_simulator(search.guard.env) and (bounds := _bounds_in_use(search)):
        options.setdefault("action_bounds", bounds)
    for finding in search.findings:
        fault, origin = finding.fault, finding.origin
        # An infinity that the env writes on purpose means something, such as "nothing in range".
        if fault.kind == "inf" and origin and origin.kind == "constant" and fault.field in ranges:
            seen, negative = ranges[fault.field], fault.detail.startswith("-")
            value = float(f"{(seen.low if negative else seen.high):.3g}")
            fill = options.setdefault("fill", {}).setdefault(fault.field, {})
            fill["neginf" if negative else "posinf"] = value
    if search.errors and not is_batch(search.guard.env):
        options.update(Options(recover_from=search.errors).pick("recover_from"))
    subject = "gym.wrappers.TimeLimit(env, 1000)" if endless else "env"
    return f"ng.guard({', '.join([subject, *(f'{k}={v!r}' for k, v in options.items())])})"


def _bounds_in_use(search: Search) -> Any:
    """What "auto" chose, spelled out so that the user can edit it."""
    bounds: dict[str, Any] = {}
    for agent in search.driver.agents:
        declared, guarded = (boxes(space, "action") for space in search.driver.spaces(agent)[1:])
        if isinstance(search.guard, BatchGuard):
            guarded = boxes(search.guard.check.action_space, "action")
        for (name, _, own), (*_, box) in zip(declared, guarded, strict=True):
            if is_unbounded(own):
                sides = box.low, box.high
                bounds[name] = tuple((v if np.ptp(v) else v.flat[0]).tolist() for v in sides)
    return bounds.get("action", bounds)
