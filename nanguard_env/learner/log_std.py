"""The spread of a policy's actions: a log_std that can run away, or a std that can go below 0."""

import math
import re
from collections.abc import Mapping

import torch
from torch import Tensor

ALARM = 5.0
"""A standard deviation of 150, for actions of size 1. The variance overflows near 44."""
_OVERFLOWING, _COLLAPSED = 20.0, -10.0  # beyond these it is named as a bad gradient's cause
_LOG_NAMES = re.compile(r"log(std|stddev|sigma)s?(param|parameter)?$|sigmaparam$")
_RAW_NAMES = re.compile(r"(action|actor|policy|noise)?(std|stddev|sigma)s?(param|parameter)?")


def is_log_std(name: str) -> bool:
    """Going by the last part of a parameter's name. `sigma_param` is Tianshou's."""
    return bool(_LOG_NAMES.search(_plain(name)))


def is_raw_std(name: str, parameter: Tensor) -> bool:
    """One that does not start above 0 must be transformed before it is used."""
    is_named = _RAW_NAMES.fullmatch(_plain(name)) and not is_log_std(name)
    return bool(is_named and (parameter > 0).all())


class LogStd:
    """The largest log_std of each update."""

    def __init__(self, cap: float | None, built_in_cap: float) -> None:
        self.cap, self._alarm = cap, min(ALARM, 0.75 * built_in_cap, cap or math.inf)
        self.parameters: list[Tensor] = []
        self.first = self.latest = math.nan

    def is_running_away(self, value: float) -> bool:
        """Note the latest."""
        self.latest = value
        if math.isnan(self.first):
            self.first = value
        return value >= self._alarm and value >= self.first + 1

    def outlook(self, suspects: str) -> str:
        """For one that is running away."""
        if self.cap is not None and self.latest >= self.cap:
            return f"It is held at max_log_std, but something pushes it up: lower {suspects}."
        return (
            "Its actions are turning into noise at the bounds, and it will go on to overflow or "
            f"stick at its cap. Lower {suspects}, or pass max_log_std=2."
        )

    def course(self) -> str:
        """Where it has gone, if there is one."""
        if not math.isfinite(self.first):
            return ""
        moved = "rose" if self.latest > self.first + 0.05 else "went"
        return f"log_std {moved} from {round(self.first, 1) + 0:g} to {round(self.latest, 1) + 0:g}"

    def cause(self, names: Mapping[Tensor, str], suspects: str) -> str | None:
        """If it is extreme enough to overflow a log-probability."""
        highest = max([self.latest, *(one.max().item() for one in self.parameters)], key=_or_zero)
        if highest > _OVERFLOWING:
            return f"A log_std of {highest:.3g} is too large to compute with. Lower {suspects}."
        for one in self.parameters:
            if (lowest := torch.min(one).item()) < _COLLAPSED:
                return (
                    f"{names[one]} has collapsed to {lowest:.3g}, so the log-probability of any "
                    "action but the mean is huge. Clamp it from below."
                )
        return None


def _or_zero(value: float) -> float:
    return 0.0 if math.isnan(value) else value


def _plain(name: str) -> str:
    return name.rpartition(".")[2].replace("_", "").lower()
