"""Keeps an EvalCallback from taking a model for the best because its episodes were cut short."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...patches import replaced


class _Episode(NamedTuple):
    paid: float
    is_cut: bool


class BestModel:
    """A cut episode counts as no better than the worst whole one of the two models compared.

    EvalCallback saves a model whose mean is above `best_mean_reward`. So that is set to an infinity
    that gives the right answer, and to the judged score before anybody else reads it.
    """

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._best: list[_Episode] = []
        self._latest: list[_Episode] = []
        self._before, self._after = -math.inf, -math.inf  # the best score, around an evaluation
        self._is_steering = False

    @contextlib.contextmanager
    def judging(self) -> Iterator[None]:
        callback = self._callback
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(callback, "on_step", self._around(callback.on_step)))
            for name in ("callback_on_new_best", "callback"):
                if (child := getattr(callback, name, None)) is not None:
                    stack.enter_context(replaced(child, "on_step", self._settling(child.on_step)))
            yield

    def see(self, paid: float, is_cut: bool) -> None:
        """Note an episode of the evaluation, which may be its last."""
        self._latest.append(_Episode(float(paid), is_cut))
        episodes = [*self._latest, *self._best]
        if not any(one.is_cut for one in episodes):
            return
        worst = min((one.paid for one in episodes if not one.is_cut), default=-math.inf)
        score = _score(self._latest, worst)
        is_better = score > (_score(self._best, worst) if self._best else self._before)
        self._after, self._is_steering = score if is_better else self._before, True
        self._callback.best_mean_reward = -math.inf if is_better else math.inf

    def _around(self, step: Callable[[], bool]) -> Callable[[], bool]:
        def judged_step() -> bool:
            self._before, self._latest = self._callback.best_mean_reward, []
            try:
                return step()
            finally:
                self._settle()
                if self._latest and self._callback.best_mean_reward != self._before:
                    self._best = self._latest

        return judged_step

    def _settling(self, step: Callable[[], bool]) -> Callable[[], bool]:
        def settled_step() -> bool:
            self._settle()
            return step()

        return settled_step

    def _settle(self) -> None:
        if self._is_steering:
            self._callback.best_mean_reward, self._is_steering = self._after, False


def _score(episodes: list[_Episode], worst: float) -> float:
    return statistics.fmean(min(one.paid, worst) if one.is_cut else one.paid for one in episodes)
