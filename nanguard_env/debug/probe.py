"""`check`: hunt for an env's faults before training does."""

import contextlib
import dataclasses
import itertools
import os
import random
import tempfile
import time
from typing import Any

import numpy as np

from ..compose import compose, find_guard, name_module
from ..faults.fault import Fault
from ..faults.options import Options, positive
from ..faults.seat import Turn
from ..incidents.format import load
from ..incidents.journal import Log
from ..incidents.recorder import Recorder
from ..spaces.bounds import is_unbounded
from ..spaces.fields import boxes
from ..wrappers.check_finite import has_time_limit
from . import envs
from .drivers import Driver, driver_for
from .origin import Origin
from .policies import STRATEGIES, Policy
from .rehearsal import Rehearsal, Script
from .replay import Progress, Replay, undisturbing
from .review import Range, Ranges, review_actions, review_ranges

_FIRST_EPISODE_CAP = 250  # it doubles with each round of the strategies
_RESETS_A_ROUND = 50


@dataclasses.dataclass
class Finding:
    fault: Fault
    strategy: str
    incident: str | None
    """The path of its incident file."""
    origin: Origin | None = None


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
    budget = _Budget(
        positive("max_steps", max_steps), positive("max_seconds", max_seconds), progress
    )
    options = Options.from_keywords({**given, "normalize_actions": False})
    keeps_files = options.record_dir is not None
    with undisturbing(), contextlib.ExitStack() as stack:
        if not keeps_files:  # an origin is found by replaying a file
            options.record_dir = stack.enter_context(tempfile.TemporaryDirectory())
        factory = _Seeded(envs.factory_for(target), seed)
        env = factory()
        stack.callback(envs.release, env, factory)
        hunt = _Hunt(env, options, seed, budget)
        module = target.rpartition(":")[0] if isinstance(target, str) else ""
        if module and not module.endswith(".py"):
            name_module(hunt.guarded, module)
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
            "replay. Draw all randomness from self.np_random, and do not read the clock."
        )
    unbounded = any(is_unbounded(box) for space in actions for *_, box in boxes(space, "action"))
    call = _recommend(given, hunt, ranges, endless and type(hunt.driver) is Driver, unbounded)
    stats = hunt.referee.stats()
    return CheckResult(
        hunt.findings, notes, ranges, deterministic, stats["steps"], stats["episodes"], call
    )


class _Budget:
    def __init__(self, steps: float, seconds: float, progress: Progress | None) -> None:
        self._steps, self._seconds, self._progress = steps, seconds, progress
        self._spent, self._began = 0, 0.0

    def spend(self) -> bool:
        """Take one call of the env, if there is one left."""
        self._began = self._began or time.monotonic()
        share = max(self._spent / self._steps, (time.monotonic() - self._began) / self._seconds)
        self._spent += share < 1
        if self._progress and self._spent % 50 == 0:
            self._progress(int(1000 * share), 1000)
        return share < 1

    def episode_cap(self) -> int:
        """An episode length that leaves each strategy a turn, at the pace so far."""
        pace = self._spent / max(time.monotonic() - self._began, 1e-9)
        return max(int(min(self._steps, pace * self._seconds) / len(STRATEGIES)), 1)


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


class _Hunt:
    def __init__(self, env: Any, options: Options, seed: int, budget: _Budget) -> None:
        self.guarded = compose(env, options)
        self.driver = driver_for(env, self.guarded)
        self.referee = find_guard(self.guarded)._referee
        self._recorder: Recorder = self.referee.recorder
        self.referee.rehearsal = True
        self.findings: list[Finding] = []
        self.errors: list[type] = []
        self.ranges = Ranges()
        self.longest_finished = self.longest_unfinished = 0
        self._budget, self._rng = budget, np.random.default_rng(seed)
        self._seed: int | None = seed
        self._strategy, self._faulted = STRATEGIES[0], False
        self._seen: set[tuple[str, str]] = set()

    def sample(self) -> Log | str:
        """The log of a few short episodes, to try replay on."""
        self.referee.recorder = self
        for _ in range(3):
            self._play(STRATEGIES[0], 30)
        return self._recorder.journal.log()

    def script(self, log: Log) -> Script:
        return Script(log, self._recorder.options.pick(), self._recorder.layers)

    def run(self) -> None:
        for round_ in itertools.count():
            cap = _FIRST_EPISODE_CAP << min(round_, 20)
            for strategy in STRATEGIES:
                resets = strategy == "many resets"
                for _ in range(_RESETS_A_ROUND if resets else 1):
                    if not self._play(
                        strategy, 2 if resets else min(cap, self._budget.episode_cap())
                    ):
                        return

    def record(self, turns: list[Turn], response: str, episode: int) -> str | None:
        """Keep the first fault of each kind and field."""
        self._faulted = True
        faults = [fault for turn in turns for fault in turn.faults]
        is_new = (faults[0].kind, faults[0].field) not in self._seen
        self._seen.add((faults[0].kind, faults[0].field))
        if not is_new:
            return None
        # A built-in error is a bug to fix. A simulator's own may be a fact of life.
        if type(self.referee.caught).__module__ != "builtins":
            self.errors.append(type(self.referee.caught))
        path = self._recorder.record(turns, response, episode)
        self.findings.append(Finding(faults[0], self._strategy, path))
        return path

    def pointer(self, fault: Fault, path: str | None) -> str:
        return ""

    def _play(self, strategy: str, cap: int) -> bool:
        """Play one episode, up to its first fault. Returns whether there is budget left."""
        driver, policy = self.driver, Policy(strategy, self._rng)
        if not self._budget.spend():
            return False
        self._strategy, self._faulted, self.referee.caught = strategy, False, None
        views, ended = driver.reset(self._seed), False
        self._seed = None
        for step in range(cap + 1):
            if self._faulted:
                return True
            for view in views:
                self.ranges.add(view, driver.declared_spaces(view.agent)[0])
            if ended:
                self.longest_finished = max(self.longest_finished, step)
                return True
            if step == cap or not self._budget.spend():
                break
            actions = {
                view.agent: policy.act(
                    driver.action_space(view.agent), view.observation, view.mask, (view.agent,)
                )
                for view in views
                if view.acts
            }
            views, ended = driver.step(actions)
        if step >= _FIRST_EPISODE_CAP:
            self.longest_unfinished = max(self.longest_unfinished, step)
        return step == cap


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
    given: dict[str, Any], hunt: _Hunt, ranges: dict[str, Range], endless: bool, unbounded: bool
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


def _bounds_in_use(hunt: _Hunt) -> Any:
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
