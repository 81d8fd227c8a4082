"""Keeps SB3's scores honest: the return of clean episodes, and a watch on each EvalCallback."""

import contextlib
import statistics
from collections import deque
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

from ...batch.sub_envs import local_guards
from ...core.evaluation import other_actions
from ...core.guard import Guard
from ...errors import NanGuardError, warn
from ...learner.guard import stats_or_none
from ...libraries.sb3 import EVALUATION_HOOK
from ...patches import replaced
from ...recovery import messages
from .best import BestModel

_CLEAN = "eval/mean_reward_clean"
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
        self._callback, self._own_hook = callback, getattr(callback, EVALUATION_HOOK)
        self._before: Any = stats_or_none(callback.eval_env)
        self._evaluating_at, self._clean, self._has_warned = -1, CleanReturns(None), False
        self._cuts, self._has_notes = 0, False
        self._hooks, self._best = contextlib.ExitStack(), BestModel(callback)
        if self._before is not None:
            self._hooks.enter_context(replaced(callback, EVALUATION_HOOK, self._on_step))
            self._hooks.enter_context(self._best.judging())

    def remove(self) -> None:
        self._hooks.close()

    def _on_step(self, names: dict[str, Any], globals_: dict[str, Any]) -> None:
        self._own_hook(names, globals_)
        callback = self._callback
        if callback.n_calls != self._evaluating_at:
            self._evaluating_at, self._clean = callback.n_calls, CleanReturns(None)
            self._before = stats_or_none(callback.eval_env)  # training may have used it since
            self._cuts = 0
        self._clean.see(names["i"], names["info"])
        self._has_notes |= any("nanguard" in info for info in names["infos"])
        if names["done"] and self._before and (now := stats_or_none(callback.eval_env)):
            cuts, bridged = (now[key] - self._before[key] for key in ("cut", "bridged"))
            self._log_clean(self._clean.mean(cuts + bridged))
            is_cut = self._is_cut(names, cuts)
            if not names["is_monitor_wrapped"]:
                self._best.see(names["current_rewards"][names["i"]], is_cut)
            elif "episode" in names["info"]:
                self._best.see(names["info"]["episode"]["r"], is_cut)
            if is_cut and not self._has_warned:
                self._has_warned = True
                warn(messages.CUT_IN_SCORE.format(clean=_CLEAN))

    def _is_cut(self, names: dict[str, Any], cuts: int) -> bool:
        """With no notes, that is each episode that was truncated as the count of cuts rose."""
        if self._has_notes:
            note = names["info"].get("nanguard", {})
            return bool(note.get("cut") or note.get("response") == "cut")
        is_cut = cuts > self._cuts and bool(names["info"].get("TimeLimit.truncated"))
        if not any(names["dones"][names["i"] + 1 :]):
            self._cuts = cuts
        return is_cut

    def _log_clean(self, mean: float | None) -> None:
        logger = self._callback.logger
        if mean is None:
            logger.name_to_value.pop(_CLEAN, None)
            logger.name_to_excluded.pop(_CLEAN, None)
        else:
            logger.record(_CLEAN, mean)


def review_scoring(callback: Any) -> None:
    """Say at once if an EvalCallback's env is not like the one that the model trains on."""
    is_guarded = stats_or_none(callback.eval_env) is not None
    reason = other_actions(callback.model, callback.eval_env)
    if reason and (is_guarded or stats_or_none(callback.training_env)):
        raise NanGuardError(reason)
    if not is_guarded and any(map(_changes_views, local_guards(callback.training_env))):
        warn(_OTHER_VIEWS)


def callbacks_in(callback: object) -> Iterator[BaseCallback]:
    """All those of a tree of callbacks."""
    if isinstance(callback, BaseCallback):
        yield callback
        for child in [*getattr(callback, "callbacks", ()), getattr(callback, "callback", None)]:
            yield from callbacks_in(child)


def evaluation_callbacks(callback: object) -> Iterator[BaseCallback]:
    """Those of the tree that score the model."""
    tree = callbacks_in(callback)
    return (one for one in tree if hasattr(one, "eval_env") and hasattr(one, EVALUATION_HOOK))


def _changes_views(guard: Guard) -> bool:
    options = guard.composed_with or guard.options
    return bool(options.fill) or options.observation_bounds not in ("auto", "keep")
