"""The guard's options: checked once, and kept as plain JSON so that they fit in a spec."""

import dataclasses
import math
import numbers
import os
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from ..spaces.bounds import MAX_MAGNITUDE
from ..spaces.fields import field_names, require_known_fields

MAX_HISTORY_MB = 128  # so that any incident stays small enough to be read


@dataclasses.dataclass
class Options:
    on_fault: str = "recover"
    record_dir: Any = "nanguard_incidents"
    action_bounds: Any = "auto"
    observation_bounds: Any = "auto"
    normalize_actions: bool = True
    max_magnitude: Any = MAX_MAGNITUDE
    fill: Any = None
    fault_reward: Any = "auto"
    fault_budget: float | None = 0.5
    recover_from: Any = ()
    check_masks: bool = True
    max_incidents: int = 5
    max_disk_mb: float = 256
    max_history_mb: float = 16

    def __post_init__(self) -> None:
        if self.on_fault not in ("recover", "raise"):
            raise ValueError(f"on_fault must be 'recover' or 'raise', not {self.on_fault!r}.")
        if self.record_dir is not None:
            self.record_dir = os.fspath(self.record_dir)
        for label in ("normalize_actions", "check_masks"):
            if getattr(self, label) not in (True, False):
                raise ValueError(f"{label} must be True or False, not {getattr(self, label)!r}.")
            setattr(self, label, bool(getattr(self, label)))
        self.action_bounds = _by_field(
            self.action_bounds, lambda v: _bounds("action_bounds", v, ("auto",))
        )
        self.observation_bounds = _by_field(
            self.observation_bounds, lambda v: _bounds("observation_bounds", v, ("auto", "keep"))
        )
        self.max_magnitude = _by_field(self.max_magnitude, lambda v: positive("max_magnitude", v))
        self.fill = _fill(self.fill)
        if not (isinstance(self.fault_reward, str) and self.fault_reward == "auto"):
            self.fault_reward = _number(
                "fault_reward", self.fault_reward, "'auto' or a finite number", math.isfinite
            )
        if self.fault_budget is not None:
            self.fault_budget = _number(
                "fault_budget", self.fault_budget, "None or from 0 to 1", lambda v: 0 <= v <= 1
            )
        several = not isinstance(self.recover_from, str | type)
        named = (self.recover_from or ()) if several else [self.recover_from]
        self.recover_from = [_exception_name(one) for one in named]
        self.max_incidents = math.ceil(positive("max_incidents", self.max_incidents))
        self.max_disk_mb = positive("max_disk_mb", self.max_disk_mb)
        self.max_history_mb = positive("max_history_mb", self.max_history_mb, MAX_HISTORY_MB)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        valid = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in valid:
                raise TypeError(f"Unknown option {name!r}. Valid options: {', '.join(valid)}.")
        return cls(**keywords)

    def pick(self, *names: str) -> dict[str, Any]:
        """The named options, or all of them, as keyword arguments."""
        return {name: getattr(self, name) for name in names or vars(self)}

    def require_known_fields(self, observations: Iterable[Space], actions: Iterable[Space]) -> None:
        observed = [name for space in observations for name in field_names(space, "observation")]
        acted = [name for space in actions for name in field_names(space, "action")]
        require_known_fields("observation_bounds", self.observation_bounds, observed)
        require_known_fields("action_bounds", self.action_bounds, acted)
        for label in ("max_magnitude", "fill"):
            require_known_fields(label, getattr(self, label), [*observed, *acted, "reward"])

    def recovers_from(self, error: BaseException) -> bool:
        return any(_dotted(kind) in self.recover_from for kind in type(error).__mro__)


def positive(label: str, value: Any, most: float = math.inf) -> float:
    expected = "a positive number" + (f" up to {most}" if most < math.inf else "")
    return _number(label, value, expected, lambda v: 0 < v <= most)


def finite(label: str, value: Any) -> float:
    return _number(label, value, "a finite number", math.isfinite)


def _number(label: str, value: Any, expected: str, accepts: Callable[[float], bool]) -> float:
    if not isinstance(value, numbers.Real) or not accepts(float(value)):
        raise ValueError(f"{label} must be {expected}, not {value!r}.")
    return float(value)


def _by_field(option: Any, tidy: Callable[[Any], Any]) -> Any:
    if isinstance(option, Mapping):
        return {name: tidy(value) for name, value in option.items()}
    return tidy(option)


def _bounds(label: str, value: Any, words: tuple[str, ...]) -> Any:
    if isinstance(value, str) and value in words:
        return value
    try:
        low, high = (np.asarray(side, dtype=float) for side in value)
        ordered = (low <= high).all()
    except (TypeError, ValueError):
        choices = f"{', '.join(map(repr, words))}, (low, high) or a mapping of these by field"
        raise ValueError(f"{label} must be {choices}, not {value!r}.") from None
    if not ordered:
        raise ValueError(f"{label} must have low <= high, not low {low} and high {high}.")
    return [low.tolist(), high.tolist()]


def _fill(fill: Any) -> dict[str, dict[str, float]] | None:
    if fill is None:
        return None
    keys = {"nan", "posinf", "neginf"}
    if not isinstance(fill, Mapping) or not all(
        isinstance(values, Mapping) and set(values) <= keys for values in fill.values()
    ):
        raise ValueError(
            "fill must map each field to values for 'nan', 'posinf' or 'neginf', such as "
            f"{{'observation': {{'posinf': 10.0}}}}, not {fill!r}."
        )
    return {
        name: {key: finite(f"fill for {name}", value) for key, value in values.items()}
        for name, values in fill.items()
    }


def _exception_name(named: Any) -> str:
    kind = named
    if isinstance(named, str):
        if "<locals>" in named or named.startswith("__main__."):
            return named  # it cannot be imported, or not in every process
        try:
            kind = pkgutil.resolve_name(named if "." in named else f"builtins.{named}")
        except (ImportError, AttributeError, ValueError):
            kind = None
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise ValueError(
            "recover_from takes exception types or their dotted names, such as ValueError or "
            f"'mujoco.FatalError'; {named!r} is neither."
        )
    return _dotted(kind)


def _dotted(kind: type) -> str:
    module = "__main__" if kind.__module__ == "__mp_main__" else kind.__module__
    return f"{module}.{kind.__qualname__}"
