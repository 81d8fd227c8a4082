"""Keeps SB3's scores honest: the return of clean episodes, and a watch on each EvalCallback."""

import statistics
from collections import deque
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from ..core.guard import Guard
from ..core.sub_envs import local_guards
from ..errors import warn
from ..recovery import messages
from ._learner import stats_or_none

_CLEAN = "eval/mean_reward_clean"
_HOOK = "_log_success_callback"  # what an EvalCallback has `evaluate_policy` call at each step
_OTHER_UNITS = (
    "The model sends actions in {model}, but the evaluation env takes them in {env}, so its score "
    "will be wrong. Guard the evaluation env in the same way as the training env."
)
_OTHER_VIEWS = (
    "The model trains on observations that the guard clips or fills, but the evaluation env is "
    "bare, so its score will be wrong. Guard the evaluation env in the same way."
)


class CleanReturns:
    """The latest returns that a Monitor gave for episodes with no fault."""

    def __init__(self, window: int | None) -> None:
        self._returns: deque[float] = deque(maxlen=window)
        self._faulty_rows: set[int] = set()
        self._has_seen_fault = False

    def see(self, row: int, info: dict[str, Any]) -> None:
        if "nanguard" in info:
            self._faulty_rows.add(row)
            self._has_seen_fault = True
        if isinstance(episode := info.get("episode"), dict) and "r" in episode:
            if row not in self._faulty_rows:
                self._returns.append(float(episode["r"]))
            self._faulty_rows.discard(row)

    def mean(self, repaired: int) -> float | None:
        """None if there is no such episode, or if the steps that were `repaired` had no note."""
        can_tell = self._has_seen_fault or not repaired
        return statistics.fmean(self._returns) if self._returns and can_tell else None


class EvaluationWatch:
    """Sits in one EvalCallback, until it is removed."""

    def __init__(self, callback: Any) -> None:
        self._callback, self._own_hook = callback, getattr(callback, _HOOK)
        self._before = stats_or_none(callback.eval_env)
        self._evaluating_at, self._clean, self._has_warned = -1, CleanReturns(None), False
        acted, taken = callback.model.action_space, callback.eval_env.action_space
        if acted != taken and (self._before or stats_or_none(callback.training_env)):
            warn(_OTHER_UNITS.format(model=acted, env=taken))
        elif not self._before and any(map(_changes_views, local_guards(callback.training_env))):
            warn(_OTHER_VIEWS)
        if self._before is not None:
            setattr(callback, _HOOK, self._on_step)

    def remove(self) -> None:
        if vars(self._callback).get(_HOOK) == self._on_step:
            setattr(self._callback, _HOOK, self._own_hook)

    def _on_step(self, names: dict[str, Any], globals_: dict[str, Any]) -> None:
        self._own_hook(names, globals_)
        callback = self._callback
        if callback.n_calls != self._evaluating_at:
            self._evaluating_at, self._clean = callback.n_calls, CleanReturns(None)
            self._before = stats_or_none(callback.eval_env)  # training may have used it since
        self._clean.see(names["i"], names["info"])
        if names["done"] and self._before and (now := stats_or_none(callback.eval_env)):
            cut, bridged = (now[key] - self._before[key] for key in ("cut", "bridged"))
            mean = self._clean.mean(cut + bridged)
            if mean is None:
                callback.logger.name_to_value.pop(_CLEAN, None)
                callback.logger.name_to_excluded.pop(_CLEAN, None)
            else:
                callback.logger.record(_CLEAN, mean)
            is_cut = cut or names["info"].get("nanguard", {}).get("response") == "cut"
            if is_cut and not self._has_warned:
                self._has_warned = True
                warn(messages.CUT_IN_SCORE.format(clean=_CLEAN))


def evaluation_callbacks(callback: object) -> Iterator[BaseCallback]:
    """Those in a tree of callbacks."""
    if hasattr(callback, "eval_env") and hasattr(callback, _HOOK):
        yield callback  # type: ignore[misc]
    for child in [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]:
        if isinstance(child, BaseCallback):
            yield from evaluation_callbacks(child)


def _changes_views(guard: Guard) -> bool:
    options = guard.composed_with or guard.options
    return bool(options.fill) or options.observation_bounds not in ("auto", "keep")
