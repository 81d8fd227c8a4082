"""The layout of rsl_rl's step, which has one flag for an ending, and time-outs in its extras."""

from typing import Any

import numpy as np

from ..guard import BatchGuard
from .gymnasium import GymnasiumLayout

TIME_OUTS = "time_outs"


class RslLayout(GymnasiumLayout):
    """It also takes Gymnasium's five values, since a simulator may return either."""

    _tells_final_info = False

    def step(self, returned: Any, guard: BatchGuard) -> Any:
        if len(returned) == 5:
            return super().step(returned, guard)
        observations, rewards, dones, extras = returned
        dones = np.asarray(dones)
        time_outs = np.asarray(extras.get(TIME_OUTS, np.zeros(dones.shape, bool)))
        were_cut = (time_outs.reshape(dones.shape) != 0) & (dones > 0)
        step = observations, rewards, np.where(were_cut, False, dones), were_cut, extras
        observations, rewards, terminated, truncated, extras = super().step(step, guard)
        if truncated is were_cut:
            return observations, rewards, returned[2], extras
        time_outs = np.where((truncated & ~were_cut).reshape(time_outs.shape), True, time_outs)
        dones = np.logical_or(terminated, truncated).astype(dones.dtype)
        return observations, rewards, dones, {**extras, TIME_OUTS: time_outs}
