"""What a search has shown, in a form that does not keep its env alive."""

import dataclasses
from typing import Any

import numpy as np

from ..batch.guard import BatchGuard
from ..faults import Fault
from ..origin import Origin
from ..spaces import boxes, is_unbounded
from ..stack import is_batch, is_simulator
from .drivers import EnvDriver
from .review import review_actions, review_ranges
from .search import Finding, Search


class Survey:
    """Made when the search is over, while its env is still open."""

    def __init__(self, search: Search, notes: list[str]) -> None:
        env, driver, stats = search.guard.env, search.driver, search.guard.stats()
        self.findings, self.errors, self.is_batch = search.findings, search.errors, is_batch(env)
        self.healthy_steps, self.episodes = search.healthy_steps, stats["episodes"]
        self.steps: int = getattr(driver, "steps", 0) or stats["steps"]  # a batch's as a whole
        self.ranges, self._latest_call = search.ranges.finish(), search.latest_call
        self.notes = notes + search.add_deciding_errors()
        self.action_bounds = None
        if not is_simulator(env):  # its actions are left as they are
            self.action_bounds = _bounds_in_use(search)
            actions = (driver.spaces(agent)[1] for agent in driver.agents)
            self.notes += dict.fromkeys(note for one in actions for note in review_actions(one))
        self.needs_time_limit = search.seems_endless and type(driver) is EnvDriver
        if search.seems_endless:
            self.notes.append(
                "There seems to be no time limit: an episode was still running after "
                f"{search.longest_unfinished:,} steps. Until one ends, trainers report a NaN mean "
                "return. If its episodes are only longer than that, add none."
            )
        self.notes += review_ranges(self.ranges, search.ranges.largest, search.ranges.strays)
        self.notes += search.ranges.notes.values()

    def add_hang(self, origin: Origin) -> None:
        """The latest call did not return. It gets no incident, whose replay would hang as well."""
        strategy, step = self._latest_call
        fault = Fault("hang", "step" if step else "reset", step=step)
        self.findings.append(Finding(fault, strategy, None, dataclasses.replace(origin, step=step)))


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
