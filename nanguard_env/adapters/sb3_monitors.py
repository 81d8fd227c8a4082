"""The Monitors beneath a guarded VecEnv, which count each step before the guard has repaired it."""

import functools
import types
from collections.abc import Callable
from typing import Any

from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv, VecMonitor

from ..core.monitor import end_episode

_ENDED_REWARDS, _MENDED = "nanguard_ended_rewards", "nanguard_episode"


class MonitorsBeneath:
    """Mends their records, to what a Monitor above each sub-env's guard would have."""

    def __init__(self, venv: VecEnv) -> None:
        self._venv = venv
        self._has_one = venv.env_is_wrapped(_Visit(_keep_ended_rewards))  # type: ignore[arg-type]

    def mend(self, row: int, info: dict[str, Any], paid: float | None, is_cut: bool) -> Any:
        """Returns the row's `info["episode"]`, if it has ended. `paid` is a repaired reward."""
        if not self._has_one[row]:
            return None
        if not (is_cut or "episode" in info):
            self._visit(row, _mend_step, paid)
            return None
        self._visit(row, _mend_episode, paid, info)
        return self._venv.get_attr(_MENDED, row)[0]

    def _visit(self, row: int, mend: Callable[..., None], *arguments: object) -> None:
        self._venv.env_is_wrapped(_Visit(mend, *arguments), row)  # type: ignore[arg-type]


def beneath_vec_monitor(venv: Any) -> VecEnv:
    """What a guard steps: a VecMonitor is left to count each step once that is repaired."""
    return venv.venv if type(venv).step_wait is VecMonitor.step_wait else venv


def counted_by(monitor: Any, step: tuple[Any, ...]) -> Any:
    """The step as this VecMonitor returns it."""
    beneath, monitor.venv = monitor.venv, types.SimpleNamespace(step_wait=lambda: step)
    try:
        return monitor.step_wait()
    finally:
        monitor.venv = beneath


class _Visit:
    """Calls a function with a sub-env's Monitor, in whichever process that lives.

    A VecEnv has no call for that, but `env_is_wrapped` tries `isinstance` on each layer.
    """

    def __init__(self, function: Callable[..., None], *arguments: object) -> None:
        self._function, self._arguments = function, arguments

    def __instancecheck__(self, layer: object) -> bool:
        if is_monitor := isinstance(layer, Monitor):
            self._function(layer, *self._arguments)
        return is_monitor


def _keep_ended_rewards(monitor: Monitor) -> None:
    """The VecEnv resets a sub-env that has ended before the guard sees its last step."""
    vars(monitor)["reset"] = functools.partial(_reset, monitor)


def _reset(monitor: Monitor, **keywords: Any) -> Any:
    if monitor.rewards:
        vars(monitor)[_ENDED_REWARDS] = monitor.rewards
    return type(monitor).reset(monitor, **keywords)


def _mend_step(monitor: Monitor, paid: float) -> None:
    if monitor.rewards:
        monitor.rewards[-1] = paid


def _mend_episode(monitor: Monitor, paid: float | None, info: dict[str, Any]) -> None:
    rewards = vars(monitor)[_ENDED_REWARDS]
    if paid is not None:
        rewards[-1] = paid
    vars(monitor)[_MENDED] = end_episode(monitor, rewards, info, was_counted="episode" in info)
