"""The guard's options: checked once, and kept as plain JSON so that they fit in a spec."""

import dataclasses
import math
import numbers
import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
else:  # `nanguard run` checks any options before it starts, and NumPy would double that time
    ArrayLike = Any

MAX_MAGNITUDE = 1e10
FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127
MAX_HISTORY_MB = 128  # so that any incident stays small enough to be read
UNTOUCHED = "untouched"  # the action_bounds of `nanguard run`, which its incidents record

OnFault = Literal["recover", "raise"]
OnOutlier = Literal["warn", "repair", "ignore"]
AnnotateInfo = bool | Literal["text"]
Directory = str | os.PathLike[str]
Bounds = tuple[ArrayLike, ArrayLike] | list[ArrayLike]
_ActionChoice = Literal["auto"] | Bounds
_ObservationChoice = Literal["auto", "keep"] | Bounds
ActionBounds = _ActionChoice | Mapping[str, _ActionChoice]
ObservationBounds = _ObservationChoice | Mapping[str, _ObservationChoice]
Magnitude = float | Mapping[str, float]
FillValues = Mapping[Literal["nan", "posinf", "neginf"], float]
Fill = Mapping[str, FillValues] | None
FaultReward = float | Literal["auto"]
Restart = Callable[[Any], Any] | None
Exceptions = type[Exception] | str | Sequence[type[Exception] | str]

CHECK_OPTIONS = ["on_fault", "max_magnitude", "fill", "fault_reward", "fault_budget"]
CHECK_OPTIONS += ["recover_from", "check_masks", "annotate_info", "on_outlier", "trace"]
RECORD_OPTIONS = ["record_dir", "max_incidents", "max_disk_mb", "max_history_mb"]


@dataclasses.dataclass
class Options:
    """All the options of `guard`. docs/options.md says what each means."""

    on_fault: OnFault = "recover"
    record_dir: Directory | None = "nanguard_incidents"
    action_bounds: ActionBounds = "auto"
    observation_bounds: ObservationBounds = "auto"
    normalize_actions: bool = True
    max_magnitude: Magnitude = MAX_MAGNITUDE
    fill: Fill = None
    fault_reward: FaultReward = "auto"
    fault_budget: float | None = 0.5
    recover_from: Exceptions = ()
    check_masks: bool = True
    annotate_info: AnnotateInfo = True
    on_outlier: OnOutlier = "warn"
    max_incidents: int = 5
    max_disk_mb: float = 256
    max_history_mb: float = 16
    restart: Restart = None
    trace: bool = True

    def __post_init__(self) -> None:
        if self.on_fault not in ("recover", "raise"):
            raise ValueError(f"on_fault must be 'recover' or 'raise', not {self.on_fault!r}.")
        if self.on_outlier not in ("warn", "repair", "ignore"):
            choices = "'warn', 'repair' or 'ignore'"
            raise ValueError(f"on_outlier must be {choices}, not {self.on_outlier!r}.")
        if not (self.restart is None or callable(self.restart)):
            raise ValueError(f"restart must be a function of row indices, not {self.restart!r}.")
        if self.record_dir is not None:
            self.record_dir = os.fspath(self.record_dir)
        if self.annotate_info not in (True, False, "text"):
            given = self.annotate_info
            raise ValueError(f"annotate_info must be True, False or 'text', not {given!r}.")
        self.annotate_info = "text" if self.annotate_info == "text" else bool(self.annotate_info)
        for label in ("normalize_actions", "check_masks", "trace"):
            if getattr(self, label) not in (True, False):
                raise ValueError(f"{label} must be True or False, not {getattr(self, label)!r}.")
            setattr(self, label, bool(getattr(self, label)))
        if self.keeps_actions:
            self.normalize_actions = False
        else:
            self._tidy("action_bounds", _bounds, ("auto",))
        self._tidy("observation_bounds", _bounds, ("auto", "keep"))
        self._tidy("max_magnitude", positive)
        self.fill = _fill(self.fill)
        if not (isinstance(self.fault_reward, str) and self.fault_reward == "auto"):
            expected = "'auto' or a finite number"
            self.fault_reward = _number("fault_reward", self.fault_reward, expected, math.isfinite)
        if self.fault_budget is not None:
            share, expected = self.fault_budget, "None or from 0 to 1"
            self.fault_budget = _number("fault_budget", share, expected, lambda v: 0 <= v <= 1)
        self.recover_from = [_exception_name(one) for one in _listed(self.recover_from)]
        self.max_incidents = math.ceil(positive("max_incidents", self.max_incidents))
        self.max_disk_mb = positive("max_disk_mb", self.max_disk_mb)
        self.max_history_mb = positive("max_history_mb", self.max_history_mb, MAX_HISTORY_MB)

    @property
    def keeps_actions(self) -> bool:
        """Whether no action is bounded, clipped or copied. Only `nanguard run` asks for that."""
        return isinstance(self.action_bounds, str) and self.action_bounds == UNTOUCHED

    def _tidy(self, name: str, check: Callable[..., object], *more: object) -> None:
        """Check an option that may be given by field."""
        if isinstance(option := getattr(self, name), Mapping):
            setattr(self, name, {field: check(name, one, *more) for field, one in option.items()})
        else:
            setattr(self, name, check(name, option, *more))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        """The options, or an error that lists the valid names."""
        valid = [field.name for field in dataclasses.fields(cls)]
        for name in keywords:
            if name not in valid:
                raise TypeError(f"Unknown option {name!r}. Valid options: {', '.join(valid)}.")
        return cls(**keywords)

    def for_one_env(self) -> "Options":
        """Itself, unless it has an option that only a batch takes."""
        if self.restart is not None:
            raise ValueError(
                "restart= is for a batch. The guard restarts one env with its reset()."
            )
        return self

    def for_a_batch(self) -> "Options":
        """Itself, unless it has an option that a batch cannot take."""
        if self.recover_from:
            raise ValueError(
                "recover_from= is for one env. An exception ends the step of a whole batch, and "
                "does not say which sub-env raised it. Guard each sub-env, with recover_from=."
            )
        return self

    def pick(self, *names: str) -> dict[str, Any]:
        """The named options, or all that are plain data, as keyword arguments."""
        return {name: getattr(self, name) for name in names or vars(self) if name != "restart"}

    def recovers_from(self, error: Exception) -> bool:
        """Whether `recover_from` names the error's class, or a base of it."""
        return any(_dotted(kind) in _listed(self.recover_from) for kind in type(error).__mro__)


def for_field(option: object, name: str, default: object) -> Any:
    """An option's value for one field. In a mapping, the nearest enclosing field decides."""
    if not isinstance(option, Mapping):
        return option
    while name and name not in option:
        name = name.rpartition(".")[0]
    return option[name] if name else default


def with_limits(given: Mapping[str, Any], limits: Mapping[str, float]) -> dict[str, Any]:
    """These options, with a `max_magnitude` for some fields on top of their own."""
    own = given.get("max_magnitude", {})
    if not isinstance(own, Mapping):
        own = dict.fromkeys(["observation", "action", "reward"], own)
    return {**given, "max_magnitude": {**own, **limits}} if limits else dict(given)


def magnitude_limit(options: Options, name: str) -> float:
    """A field's `max_magnitude`. What would overflow float32 is beyond it, whatever it says."""
    return min(for_field(options.max_magnitude, name, MAX_MAGNITUDE), FLOAT32_MAX)


def positive(label: str, value: object, most: float = math.inf) -> float:
    """The value as a float, or an error that names it by `label`."""
    expected = "a positive number" + (f" up to {most}" if most < math.inf else "")
    return _number(label, value, expected, lambda v: 0 < v <= most)


def finite(label: str, value: object) -> float:
    """The value as a float, or an error that names it by `label`."""
    return _number(label, value, "a finite number", math.isfinite)


def _number(label: str, value: object, expected: str, accepts: Callable[[float], bool]) -> float:
    if not isinstance(value, numbers.Real) or not accepts(float(value)):
        raise ValueError(f"{label} must be {expected}, not {value!r}.")
    return float(value)


def _bounds(label: str, value: Any, words: tuple[str, ...]) -> Any:
    if isinstance(value, str) and value in words:
        return value
    import numpy as np

    try:
        low, high = (np.asarray(side, dtype=float) for side in value)
        ordered = (low <= high).all()
    except (TypeError, ValueError):
        choices = f"{', '.join(map(repr, words))}, (low, high) or a mapping of these by field"
        raise ValueError(f"{label} must be {choices}, not {value!r}.") from None
    if not ordered:
        raise ValueError(f"{label} must have low <= high, not low {low} and high {high}.")
    return [low.tolist(), high.tolist()]


def _fill(fill: object) -> Fill:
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


def _listed(named: Exceptions) -> Sequence[type[Exception] | str]:
    return [named] if isinstance(named, str | type) else named or ()


def _exception_name(named: object) -> str:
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
