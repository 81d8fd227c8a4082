"""The insides of Stable-Baselines3 that we rely on. Nothing here imports it."""

import contextlib
import functools
import sys
import time
import traceback
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import NanGuardError
from ..stack import is_a

EVALUATION_HOOK = "_log_success_callback"  # an EvalCallback has `evaluate_policy` call it each step
_EVALUATIONS = "stable_baselines3.common.evaluation", "sb3_contrib.common.maskable.evaluation"
_WORKER = "stable_baselines3.common.vec_env.subproc_vec_env"
_ENDED_REWARDS, _MENDED = "nanguard_ended_rewards", "nanguard_episode"


# Models and VecEnvs.


def last_observations(model: Any) -> Any:
    """Those that the model's policy acts on next."""
    return model._last_obs


def is_waiting(batch: object) -> bool:
    """Whether it is a SubprocVecEnv that has yet to read its workers' answers."""
    return bool(vars(batch).get("waiting"))


def filter_observations(venv: Any, change: Callable[[int, Any], object]) -> None:
    """Have a DummyVecEnv keep `change(row, observation)`, in place of each observation."""
    venv._save_obs = functools.partial(_save_changed, venv, change)


def _save_changed(venv: Any, change: Callable[[int, Any], object], row: int, seen: object) -> None:
    type(venv)._save_obs(venv, row, change(row, seen))


# What its running functions hold.


def evaluation_under_way() -> tuple[Any, Any] | None:
    """The model and the VecEnv of the `evaluate_policy` that has called us, if one has."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        name = frame.f_code.co_name
        if name == "evaluate_policy" and frame.f_globals.get("__name__") in _EVALUATIONS:
            return frame.f_locals["model"], frame.f_locals["env"]
    return None


def is_asked_to_reset() -> bool:
    """Whether this is a SubprocVecEnv's worker, and its parent is in `reset`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if _is_worker(frame))
    return any(frame.f_locals.get("cmd") == "reset" for frame in frames)


def raise_in_parent(error: NanGuardError) -> None:
    """If the error has ended a SubprocVecEnv's worker, have its parent raise that, not EOFError."""
    for frame, _ in traceback.walk_tb(error.__traceback__):  # those that it came up through
        if _is_worker(frame):
            with contextlib.suppress(KeyError, OSError):
                frame.f_locals["remote"].send(_RaisedOnArrival(str(error)))


def _is_worker(frame: types.FrameType) -> bool:
    return frame.f_code.co_name == "_worker" and frame.f_globals.get("__name__") == _WORKER


class _RaisedOnArrival(str):
    def __reduce__(self) -> tuple[object, ...]:
        return _raise, (str(self),)


def _raise(message: str) -> None:
    raise NanGuardError(message)


# A Monitor's records, in which it has counted a step before the guard repairs that.


def is_monitor(layer: object) -> bool:
    """Whether it is SB3's Monitor."""
    return is_a(layer, "stable_baselines3.common.monitor", "Monitor")


def end_episode(monitor: Any, rewards: list[float], info: Any, was_counted: bool) -> Any:
    """Record an episode with these rewards. Returns what belongs in `info["episode"]`."""
    seconds = time.time() - monitor.t_start
    if was_counted:
        _drop_last_episode(monitor)
    episode = {"r": round(sum(rewards), 6), "l": len(rewards), "t": round(seconds, 6)}
    episode |= {key: info.get(key) for key in monitor.info_keywords} | monitor.current_reset_info
    monitor.episode_returns.append(sum(rewards))
    monitor.episode_lengths.append(len(rewards))
    monitor.episode_times.append(seconds)
    if monitor.results_writer:
        monitor.results_writer.write_row(episode)
    return episode


def _drop_last_episode(monitor: Any) -> None:
    del monitor.episode_returns[-1], monitor.episode_lengths[-1], monitor.episode_times[-1]
    if monitor.results_writer:
        file = monitor.results_writer.file_handler
        rows = Path(file.name).read_bytes().rstrip()
        file.truncate(rows.rfind(b"\n") + 1)
        file.seek(0, 2)


class MonitorsBeneath:
    """Mends the records of a VecEnv's Monitors, as if each were above a guard."""

    def __init__(self, venv: Any) -> None:
        self._venv = venv
        self._has_one = venv.env_is_wrapped(_Visit(_keep_ended_rewards))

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
        self._venv.env_is_wrapped(_Visit(mend, *arguments), row)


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
        if is_monitor(layer):
            self._function(layer, *self._arguments)
        return is_monitor(layer)


def _keep_ended_rewards(monitor: Any) -> None:
    """The VecEnv resets a sub-env that has ended before the guard sees its last step."""
    vars(monitor)["reset"] = functools.partial(_reset, monitor)


def _reset(monitor: Any, **keywords: Any) -> Any:
    if monitor.rewards:
        vars(monitor)[_ENDED_REWARDS] = monitor.rewards
    return type(monitor).reset(monitor, **keywords)


def _mend_step(monitor: Any, paid: float) -> None:
    if monitor.rewards:
        monitor.rewards[-1] = paid


def _mend_episode(monitor: Any, paid: float | None, info: dict[str, Any]) -> None:
    rewards = vars(monitor)[_ENDED_REWARDS]
    if paid is not None:
        rewards[-1] = paid
    vars(monitor)[_MENDED] = end_episode(monitor, rewards, info, was_counted="episode" in info)
