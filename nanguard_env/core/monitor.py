"""SB3's Monitor beneath a guard has counted each step before the guard repairs it."""

from typing import Any

from ..faults import Transition
from ..libraries.sb3 import end_episode, is_monitor
from ..stack import layers


def monitor_in(env: object) -> Any:
    """The outermost Monitor among its wrappers, or None."""
    return next(filter(is_monitor, layers(env)), None)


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
