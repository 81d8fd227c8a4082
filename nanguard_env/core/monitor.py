"""SB3's Monitor beneath a guard has counted each step before the guard repairs it."""

import time
from pathlib import Path
from typing import Any

from ..faults import Transition
from ..stack import is_a, layers

_MODULE = "stable_baselines3.common.monitor"


def monitor_in(env: object) -> Any:
    """The outermost Monitor among its wrappers, or None."""
    return next((one for one in layers(env) if is_a(one, _MODULE, "Monitor")), None)


def mended_info(monitor: Any, raw: Transition, repaired: Transition, is_cut: bool) -> Any:
    """Make its records those of a Monitor above the guard. Returns the step's info."""
    if raw.error is not None:  # it never saw that step
        monitor.rewards.append(float(repaired.reward))
    elif repaired.reward is not raw.reward:
        monitor.rewards[-1] = float(repaired.reward)
    info, was_counted = repaired.info or {}, raw.error is None and monitor.needs_reset
    if not (is_cut or was_counted):
        return repaired.info
    episode = end_episode(monitor, monitor.rewards, info, was_counted)
    monitor.needs_reset = True
    return {**info, "episode": episode}


def end_episode(monitor: Any, rewards: list[float], info: Any, was_counted: bool) -> Any:
    """Record an episode with these rewards, and return what belongs in `info["episode"]`."""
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
