"""rsl_rl's step, which has one flag for an ending, and tells time-outs in its extras."""

from collections.abc import Callable
from typing import Any

import numpy as np

TIME_OUTS = "time_outs"


def step_with_dones(step: Callable[[Any], Any], returned: Any) -> Any:
    """Pass its four NumPy values through a function that takes and returns five."""
    observations, rewards, dones, extras = returned
    dones = np.asarray(dones)
    time_outs = np.asarray(extras.get(TIME_OUTS, np.zeros(dones.shape, bool)))
    were_cut = (time_outs.reshape(dones.shape) != 0) & (dones > 0)
    flags = np.where(were_cut, False, dones), were_cut
    observations, rewards, terminated, truncated, extras = step(
        (observations, rewards, *flags, extras)
    )
    if truncated is were_cut:
        return observations, rewards, returned[2], extras
    time_outs = np.where((truncated & ~were_cut).reshape(time_outs.shape), True, time_outs)
    dones = np.logical_or(terminated, truncated).astype(dones.dtype)
    return observations, rewards, dones, {**extras, TIME_OUTS: time_outs}
