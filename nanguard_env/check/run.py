"""`check`: search for an env's faults before training does."""

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

from ..capture import Recipe
from ..errors import NanGuardError
from ..incidents import Folder, Recording, load, temporary_folder
from ..options import Directory, Options, with_limits
from ..readable import Readable
from ..replay.isolation import isolated
from ..replay.player import Player
from ..replay.rebuild.sources import EnvSource, source_for
from ..replay.run import Replay
from ..replay.shield import outside
from ..stack import is_batch
from .batches import add_deciding_nans, options_for_batch, review_batch
from .magnitudes import healthy_limits, review_magnitudes
from .outer_wrappers import findings_above
from .review import Range, review_api
from .search import Finding, Quota, Search
from .survey import Survey


@dataclasses.dataclass
class CheckResult(Readable):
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

    def __str__(self) -> str:
        found = f"Faults found in {self.steps:,} steps and {self.episodes:,} episodes"
        lines = [f"{found}: {len(self.findings)}.", *map(str, self.findings)]
        notes = (f"- {note}" for note in self.notes)
        return "\n".join([*lines, *notes, f"Recommended: {self.recommendation}"])


class Target(NamedTuple):
    """What to check, the arguments for it, and whether it may act on the world."""

    env: object
    arguments: dict[str, Any]
    allow_outside: bool


def check(
    env: object,
    *,
    seed: int = 0,
    max_steps: int = 100_000,
    max_seconds: float = 10.0,
    record_dir: Directory | None = "nanguard_incidents",
    allow_outside: bool = False,
    **options: Any,
) -> CheckResult:
    """Review an env, a batch, a factory or a name, and search for faults, with `guard`'s options.

    With `allow_outside`, the env may start processes, connect to servers and write where it likes.

    >>> check("CartPole-v1", max_steps=500).ok
    True
    """
    target, quota = Target(env, {}, allow_outside), Quota(max_steps, max_seconds)
    return run_check(target, seed, quota, {**options, "record_dir": record_dir})


def run_check(target: Target, seed: int, quota: Quota, given: dict[str, Any]) -> CheckResult:
    """`check`, with a quota that may show progress. `given` is for the guard, not the env."""
    options = Options.from_keywords(given)
    limits = options.max_incidents, options.max_disk_mb
    folder = None if options.record_dir is None else Folder(options.record_dir, *limits)
    with isolated(target.allow_outside), temporary_folder() as drafts:
        result = _Check(seed, quota, given, drafts).run(target)
        recorded = [(one, load(one.incident)) for one in result.findings if one.incident]
    for finding, incident in recorded:
        incident.options["record_dir"] = options.record_dir
        incident.origin = finding.origin or incident.origin
        finding.incident = outside(functools.partial(folder.save, incident)) if folder else None
    return result


class _Check:
    """One search on one env, and then whatever takes further envs. Only one is open at a time."""

    def __init__(self, seed: int, quota: Quota, given: dict[str, Any], drafts: str) -> None:
        self._seed, self._quota, self._given, self._drafts = seed, quota, given, drafts
        self._source: EnvSource
        self._options: Options
        self._survey: Survey | None = None
        self._limits: dict[str, float] = {}
        self._deterministic: bool | None = None

    def run(self, target: Target) -> CheckResult:
        watchdog = self._quota.watchdog
        with watchdog.watching():
            self._quota.wait_long()
            self._source = source_for(target.env, self._seed, target.arguments)
            self._source.takes_batches = True
            sample = self._search(target.env)
            if self._survey and not self._survey.is_batch:  # a batch does not replay
                self._follow_up(self._survey, sample)
        if self._survey is None:
            raise NanGuardError(f"Building the env did not end. {watchdog.origin}")
        if watchdog.origin:
            self._survey.add_hang(watchdog.origin)
        return self._result(self._survey)

    def _search(self, target: object) -> Recording | str | None:
        """Returns the recording of some healthy steps, if there were any."""
        source, sample = self._source, None
        with contextlib.ExitStack() as stack:
            stack.callback(source.release, env := source.make())
            self._options = self._options_for(env)
            search = Search(env, self._options, self._seed, self._quota)
            _complete(search.guard.recipe, target, source)
            notes: list[str] = []
            try:
                if not is_batch(env):
                    recording = search.sample()
                    sample = recording if search.healthy_steps else None
                search.run()
                self._quota.wait_long()
                faults = [finding.fault for finding in search.findings]
                notes += review_batch(search) if is_batch(env) else review_api(env, faults)
            finally:  # also when the env hangs
                self._survey = Survey(search, notes)
            if is_batch(env):  # which does not replay
                self._trace_batch(search)
        return sample

    def _trace_batch(self, search: Search) -> None:
        self._quota.renew()
        search.trace(search.findings)
        search.guard.trace.enable(False)
        if search.guard.trace.is_of_torch and self._options.trace:
            self._quota.renew()
            add_deciding_nans(search)
        self._quota.wait_long()

    def _options_for(self, env: object) -> Options:
        self._given = {**self._source.guard_options, **self._given}
        own = {"normalize_actions": False, "annotate_info": True, "record_dir": self._drafts}
        options = Options.from_keywords(self._given | own)
        if options.on_outlier == "warn":  # that is no fault, and the ranges show it
            options.on_outlier = "ignore"
        return options_for_batch(env, options) if is_batch(env) else options

    def _follow_up(self, survey: Survey, sample: Recording | str | None) -> None:
        source, options, seed, quota = self._source, self._options, self._seed, self._quota
        if sample is not None:
            self._deterministic = isinstance(sample, Recording) and _replays(source, sample)
        self._limits = healthy_limits(survey, source, options, seed, quota)
        for finding in survey.findings:
            if finding.incident is not None:
                again = Replay(load(finding.incident), source, progress=quota.report)
                finding.origin = again.run(locate=True).origin
        if untraced := [one for one in survey.findings if one.origin is None]:  # they do not replay
            quota.renew()
            with source.looked_at() as env:
                Search(env, dataclasses.replace(options, record_dir=None), seed, quota).trace(
                    untraced
                )
            quota.wait_long()
        survey.findings += findings_above(source, options, seed, quota)

    def _result(self, survey: Survey) -> CheckResult:
        notes = survey.notes + review_magnitudes(survey.findings, self._limits)
        if not survey.healthy_steps:
            notes.append("No step came out healthy, so nothing more is known about this env.")
        elif self._deterministic is False:
            notes.append(
                "The same actions and generator states gave other values, so incidents will not "
                "replay. Draw all randomness from a NumPy Generator that the env keeps, such as "
                "self.np_random, and do not read the clock."
            )
        call = _recommend(with_limits(self._given, self._limits), survey)
        counts, is_deterministic = (survey.steps, survey.episodes), bool(self._deterministic)
        return CheckResult(survey.findings, notes, survey.ranges, is_deterministic, *counts, call)


def _complete(recipe: Recipe, target: object, source: EnvSource) -> None:
    """Tell the incidents what we know of how the env was made."""
    if isinstance(target, str):
        recipe.named_as(target, source.keywords)
    if source.uses_defaults and not recipe.id and not recipe.args:
        recipe.built_with(**source.keywords)


def _replays(source: EnvSource, recording: Recording) -> bool:
    with Player(source, recording) as player:
        return all(played.matches for played in player.play(recording[:]))


def _recommend(given: dict, survey: Survey) -> str:
    defaults, chosen = Options().pick(), Options.from_keywords(given).pick()
    options = {k: v for k, v in chosen.items() if v != defaults[k] and k != "record_dir"}
    if survey.action_bounds:
        options.setdefault("action_bounds", survey.action_bounds)
    ranges = survey.ranges
    for finding in survey.findings:
        fault, origin = finding.fault, finding.origin
        # An infinity that the env writes on purpose means something, such as "nothing in range".
        if fault.kind == "inf" and origin and origin.kind == "constant" and fault.field in ranges:
            span, negative = ranges[fault.field], fault.detail.startswith("-")
            value = float(f"{(span.low if negative else span.high):.3g}")
            fill = options.setdefault("fill", {}).setdefault(fault.field, {})
            fill["neginf" if negative else "posinf"] = value
    if survey.errors and not survey.is_batch:
        options.update(Options(recover_from=survey.errors).pick("recover_from"))
    subject = "gym.wrappers.TimeLimit(env, 1000)" if survey.needs_time_limit else "env"
    return f"ng.guard({', '.join([subject, *(f'{k}={v!r}' for k, v in options.items())])})"
