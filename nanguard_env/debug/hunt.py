"""Plays an env with each strategy in turn, within a budget, and keeps what goes wrong."""

import dataclasses
import itertools
import time
from typing import Any

import numpy as np

from ..compose import compose, find_guard
from ..faults.fault import Fault
from ..faults.options import Options
from ..faults.seat import Turn
from ..incidents.journal import Log
from ..incidents.recorder import Recorder
from .drivers import driver_for
from .origin import Origin
from .policies import STRATEGIES, Policy
from .rehearsal import Script
from .replay import Progress
from .review import Ranges

_FIRST_EPISODE_CAP = 250  # it doubles with each round of the strategies
_RESETS_A_ROUND = 50


@dataclasses.dataclass
class Finding:
    fault: Fault
    strategy: str
    incident: str | None
    """The path of its incident file."""
    origin: Origin | None = None


class Budget:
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


class Hunt:
    def __init__(self, env: Any, options: Options, seed: int, budget: Budget) -> None:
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
