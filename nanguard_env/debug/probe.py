"""`check`: hunt for an env's faults before training does."""

import contextlib
import dataclasses
import os
import random
import tempfile
from typing import Any

import numpy as np

from ..compose import recipe_of
from ..faults.options import Options, positive
from ..incidents.format import load
from ..incidents.journal import Log
from ..spaces.bounds import is_unbounded
from ..spaces.fields import boxes
from ..wrappers.check_finite import has_time_limit
from . import envs
from .drivers import Driver
from .hunt import Budget, Finding, Hunt
from .rehearsal import Rehearsal, Script
from .replay import Progress, Replay, undisturbing
from .review import Range, review_actions, review_ranges


@dataclasses.dataclass
class CheckResult:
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
        return not self.findings


def check(
    env: Any,
    *,
    seed: int = 0,
    max_steps: int = 100_000,
    max_seconds: float = 10.0,
    record_dir: str | os.PathLike[str] | None = "nanguard_incidents",
    **options: Any,
) -> CheckResult:
    """Review an env, a factory or a name, and hunt for faults. Other options are `guard`'s.

    >>> check("CartPole-v1", max_steps=500).ok
    True
    """
    return probe(env, seed, max_steps, max_seconds, {**options, "record_dir": record_dir})


def probe(
    target: Any,
    seed: int,
    max_steps: int,
    max_seconds: float,
    given: dict[str, Any],
    progress: Progress | None = None,
) -> CheckResult:
    budget = Budget(
        positive("max_steps", max_steps), positive("max_seconds", max_seconds), progress
    )
    keeps_files = Options.from_keywords(given).record_dir is not None
    with undisturbing(), contextlib.ExitStack() as stack:
        factory = _Seeded(envs.factory_for(target), seed)
        env = factory()
        stack.callback(envs.release, env, factory)
        given = {**factory.guard_options, **given}
        options = Options.from_keywords({**given, "normalize_actions": False})
        if not keeps_files:  # an origin is found by replaying a file
            options.record_dir = stack.enter_context(tempfile.TemporaryDirectory())
        hunt = Hunt(env, options, seed, budget)
        recipe = recipe_of(hunt.guarded)
        if isinstance(target, str):
            recipe.named_as(target)
        if recipe.kwargs is None and envs.uses_defaults(factory):
            recipe.built_with(*factory.arguments())
        sample = hunt.sample()
        hunt.run()
        deterministic = isinstance(sample, Log) and _replays(factory, hunt.script(sample))
        for finding in hunt.findings:
            if finding.incident is not None:
                finding.origin = Replay(load(finding.incident), factory).run(locate=True).origin
            finding.incident = finding.incident if keeps_files else None

    ranges = hunt.ranges.finish()
    actions = [hunt.driver.declared_spaces(agent)[1] for agent in hunt.driver.agents()]
    notes = list(dict.fromkeys(note for space in actions for note in review_actions(space)))
    endless = hunt.longest_unfinished > hunt.longest_finished and not has_time_limit(env)
    if endless:
        notes.append(
            f"There seems to be no time limit: an episode was still running after "
            f"{hunt.longest_unfinished:,} steps. Until one ends, trainers report a NaN mean return."
        )
    notes += review_ranges(ranges)
    if not deterministic:
        notes.append(
            "The same actions and generator states gave other values, so incidents will not "
            "replay. Draw all randomness from a NumPy Generator that the env keeps, such as "
            "self.np_random, and do not read the clock."
        )
    unbounded = any(is_unbounded(box) for space in actions for *_, box in boxes(space, "action"))
    call = _recommend(given, hunt, ranges, endless and type(hunt.driver) is Driver, unbounded)
    stats = hunt.referee.stats()
    return CheckResult(
        hunt.findings, notes, ranges, deterministic, stats["steps"], stats["episodes"], call
    )


class _Seeded:
    """Builds each env from the same global generator states, as a seeded script would."""

    def __init__(self, factory: envs.Factory, seed: int) -> None:
        self._factory, self._seed = factory, seed

    def __call__(self) -> Any:
        np.random.seed(self._seed % 2**32)
        random.seed(self._seed)
        return self._factory()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._factory, name)


def _replays(factory: envs.Factory, script: Script) -> bool:
    env = factory()
    try:
        rehearsal = Rehearsal(env, script)
        for call in range(script.last + 1):
            rehearsal.perform(call)
            step = script.step_of(call)
            if step is not None and not rehearsal.compare(step).same:
                return False
        return True
    finally:
        envs.release(env, factory)


def _recommend(
    given: dict[str, Any], hunt: Hunt, ranges: dict[str, Range], endless: bool, unbounded: bool
) -> str:
    defaults, chosen = Options().pick(), Options.from_keywords(given).pick()
    options = {k: v for k, v in chosen.items() if v != defaults[k] and k != "record_dir"}
    if unbounded:
        options.setdefault("action_bounds", "auto")
    for finding in hunt.findings:
        fault, origin = finding.fault, finding.origin
        # An infinity that the env writes on purpose means something, such as "nothing in range".
        if fault.kind == "inf" and origin and origin.kind == "constant" and fault.field in ranges:
            seen, negative = ranges[fault.field], fault.detail.startswith("-")
            value = float(f"{(seen.low if negative else seen.high):.3g}")
            fill = options.setdefault("fill", {}).setdefault(fault.field, {})
            fill["neginf" if negative else "posinf"] = value
    if hunt.errors:
        options.update(Options(recover_from=hunt.errors).pick("recover_from"))
    if options.get("action_bounds") == "auto":
        options["action_bounds"] = _bounds_in_use(hunt)
    subject = "gym.wrappers.TimeLimit(env, 1000)" if endless else "env"
    return f"ng.guard({', '.join([subject, *(f'{k}={v!r}' for k, v in options.items())])})"


def _bounds_in_use(hunt: Hunt) -> Any:
    """What "auto" chose, spelled out so that the user can edit it."""
    bounds: dict[str, Any] = {}
    for agent in hunt.driver.agents():
        declared = boxes(hunt.driver.declared_spaces(agent)[1], "action")
        for (name, _, own), (*_, box) in zip(
            declared, boxes(hunt.driver.action_space(agent), "action"), strict=True
        ):
            if is_unbounded(own):
                sides = (
                    np.unique(side) if np.ptp(side) == 0 else side for side in (box.low, box.high)
                )
                bounds[name] = tuple(
                    side.item() if side.size == 1 else side.tolist() for side in sides
                )
    return bounds.get("action", bounds)
