"""Plays an env with each strategy in turn, within a quota, and keeps what goes wrong."""

import dataclasses
import itertools
import time
from collections.abc import Callable

import gymnasium as gym
import numpy as np

from ..capture import Recorder
from ..compose import compose
from ..core.guard import guard_of
from ..faults import Fault
from ..incidents import Recording
from ..options import Options, positive
from ..origin import Origin
from ..origin.source import Site
from ..readable import Readable
from ..recovery import FaultEvent
from ..replay.player import Progress
from ..replay.shield import stop_if_denied
from ..stack import has_time_limit, is_batch
from .drivers import driver_for
from .float_errors import FloatErrors
from .policies import STRATEGIES, Policy
from .review import Ranges
from .watchdog import Watchdog

_FIRST_EPISODE_CAP = 250  # it doubles with each round of the strategies
_RESETS_A_ROUND = 50
_LONG_EPISODE = 3  # times a strategy's share of the quota
UNSEEN = "A NaN is neither less nor more than anything, and equals nothing."
_GRACE, _LONG_GRACE = 5, 120  # seconds beyond the quota, after which a call counts as a hang


@dataclasses.dataclass
class Finding(Readable):
    """A fault that `check` found, and the way of playing that led to it."""

    fault: Fault
    strategy: str
    incident: str | None  # the path of its incident file
    origin: Origin | None = None

    def __str__(self) -> str:
        lines = [f"With {self.strategy}, {self.fault}."]
        if self.origin:
            lines.append(f"Origin: {self.origin}")
        if self.incident:
            lines.append(f"Incident: {self.incident}")
        return "\n".join(lines)


class Quota:
    """The steps and seconds that a search may take, and how long it waits for one call."""

    def __init__(
        self,
        steps: float,
        seconds: float,
        progress: Progress | None = None,
        give_up: Callable[[Origin], None] | None = None,
    ) -> None:
        self._steps, self._seconds = positive("max_steps", steps), positive("max_seconds", seconds)
        self._progress, self._spent, self._began = progress, 0, 0.0
        self.watchdog = Watchdog(give_up)

    def wait_long(self) -> None:
        """For building an env, or tracing some of its steps."""
        self.watchdog.allow(self._seconds + _LONG_GRACE)

    def report(self, stage: str, done: int, total: int) -> None:
        """Progress after the search."""
        self.wait_long()
        if self._progress:
            self._progress(stage, done, total)

    def spend(self) -> bool:
        """Take one call of the env, if there is one left."""
        self._began = self._began or time.monotonic()
        share = max(self._spent / self._steps, (time.monotonic() - self._began) / self._seconds)
        if share < 1:
            self._spent += 1
        self.watchdog.allow(self._seconds + _GRACE)
        if self._progress and self._spent % 50 == 0:
            self._progress("Searching", int(1000 * share), 1000)
        return share < 1

    def renew(self) -> None:
        """For a second search, of half the size."""
        self._steps, self._seconds = self._steps / 2, self._seconds / 2
        self._spent, self._began = 0, 0.0

    def episode_cap(self) -> int:
        """An episode length that leaves each strategy a turn, at the pace so far."""
        pace = self._spent / max(time.monotonic() - self._began, 1e-9)
        return max(int(min(self._steps, pace * self._seconds) / len(STRATEGIES)), 1)


class Search:
    """Guards the env, and records the first fault of each kind and field."""

    def __init__(self, env: gym.Env, options: Options, seed: int, quota: Quota) -> None:
        guarded = compose(env, dataclasses.replace(options, record_dir=None))
        self.guard, self.driver = guard_of(guarded), driver_for(env, guarded)
        self.guard.listen_alone(self._hear)
        self._options, self._journal = options, self.guard.keep_journal(options.max_history_mb)
        self._recorder = None
        if options.record_dir is not None:
            self._recorder = Recorder(options, self.guard.recipe, self._journal)
        self.findings: list[Finding] = []
        self._origins: dict[tuple[str, str], Origin | None] = {}  # by kind and field
        self.errors: list[type[Exception]] = []
        self.ranges, self.float_errors = Ranges(getattr(self.guard, "size", 1)), FloatErrors(env)
        self.longest_finished = self.longest_unfinished = 0
        self._quota, self._rng = quota, np.random.default_rng(seed)
        self._seed: int | None = seed
        self._strategy, self._faulted = STRATEGIES[0], False
        self._step = self.healthy_steps = 0

    def sample(self) -> Recording | str:
        """The recording of a few short episodes, to try replay on."""
        for _ in range(3):
            self._play(STRATEGIES[0], 30)
        return self._journal.recording(self._options.pick(), self.guard.action_layers)

    def run(self) -> None:
        """Play until the quota is spent."""
        for round_ in itertools.count():
            cap = _FIRST_EPISODE_CAP * 2 ** min(round_, 20)
            for strategy in STRATEGIES:
                resets = strategy == "many resets"
                for _ in range(_RESETS_A_ROUND if resets else 1):
                    steps = 2 if resets else min(cap, self._quota.episode_cap())
                    if not self._play(strategy, steps):
                        return
            if not round_ and self.seems_endless:  # its episodes may only be long
                self._play(STRATEGIES[0], _LONG_EPISODE * self._quota.episode_cap())

    def trace(self, findings: list[Finding]) -> None:
        """Bring each of these faults about again, until the run has named its origin."""
        self.guard.trace.enable(self._options.trace)
        while self._options.trace and (left := [one for one in findings if one.origin is None]):
            for finding in left:
                fault, is_of_resets = finding.fault, finding.strategy == "many resets"
                cap = 2 if is_of_resets else max(2 * fault.step, _FIRST_EPISODE_CAP)
                has_quota = self._play(finding.strategy, cap)
                finding.origin = self._origins.get((fault.kind, fault.field))
                if not has_quota:
                    return

    @property
    def seems_endless(self) -> bool:
        """Whether an episode has outlasted all that have ended, with no time limit in sight."""
        is_longest = self.longest_unfinished > self.longest_finished
        return is_longest and not has_time_limit(self.guard.env) and not is_batch(self.guard.env)

    @property
    def latest_call(self) -> tuple[str, int]:
        """Its strategy, and its step."""
        return self._strategy, self._step

    def add_deciding_errors(self) -> list[str]:
        """Add each NaN that has decided a flag. Returns a note on each float error that has."""
        notes = []
        for error, flag in self.float_errors.deciding():
            site = Site("call", *error.lines[0], "", callers=error.lines[1:])
            what = f"NumPy reported a float error ({error.what}) whose result decides {flag}"
            notes.append(f"{what}, and is never returned: `{site.source}` at {site}.")
            if error.what == "invalid value":  # an infinity still compares as it should
                origin = site.origin("operation", f"{what}. {UNSEEN}", step=error.step)
                fault = Fault("unseen_nan", flag, step=error.step)
                self.findings.append(Finding(fault, error.strategy, None, origin))
        return notes

    def _hear(self, event: FaultEvent) -> None:
        stop_if_denied(event.error)
        self._faulted, fault = True, event.faults[0]
        self._origins |= {(one.kind, one.field): event.origin(one) for one in event.faults}
        if (fault.kind, fault.field) in {(f.fault.kind, f.fault.field) for f in self.findings}:
            return
        # A built-in error is a bug to fix. A simulator's own may be a fact of life.
        if event.error is not None and type(event.error).__module__ != "builtins":
            self.errors.append(type(event.error))
        path = self._recorder.record(event).path if self._recorder else None
        self.findings.append(Finding(fault, self._strategy, path))

    def _play(self, strategy: str, cap: int) -> bool:
        """Play one episode, up to its first fault. Returns whether there is quota left."""
        has_quota = self.float_errors.during(self._play_episode, strategy, cap)
        self.float_errors.end_episode(self._faulted)
        return has_quota

    def _play_episode(self, strategy: str, cap: int) -> bool:
        driver, policy = self.driver, Policy(strategy, self._rng)
        if not self._quota.spend():
            return False
        self._strategy, self._faulted, self._step = strategy, False, 0
        views, ended = driver.reset(self._seed), False
        self._seed = None
        for step in range(cap + 1):
            if self._faulted:
                return True
            self._step = step + 1
            if step:
                self.healthy_steps += 1
            for view in views:
                self.ranges.add(view, driver.spaces(view.agent)[0])
            if ended:
                self.longest_finished = max(self.longest_finished, step)
                return True
            if step == cap or not self._quota.spend():
                break
            actions, self.float_errors.when = {}, (strategy, self._step)
            for view in (view for view in views if view.acts_next):
                space = driver.spaces(view.agent)[2]
                actions[view.agent] = policy.act(space, view.observation, view.mask, (view.agent,))
            views, ended = driver.step(actions)
        if step >= _FIRST_EPISODE_CAP:
            self.longest_unfinished = max(self.longest_unfinished, step)
        return step == cap
