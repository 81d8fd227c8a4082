"""The figures that a verdict on the learner rests on. A setting is named only if one says so."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..death.verdict import env_verdict
from ..faults import element_name
from ..origin.outer_wrappers import OuterWrappers, first_non_finite
from ..origin.source import HUGE, NAN, Source
from ..origin.torch.tracer import Tracer, level_of
from ..origin.torch.wording import came_from_outside, is_overflow, is_ratio, root_of
from ..spaces import leaves
from ..values import as_numbers
from .log_std import LogStd
from .model_state import ModelState

LARGE = {"observation": 1e3, "reward": 1e4}  # enough to explain an overflow
_OVERFLOWING = 1e15  # enough by itself
NORMALISE = "Scale it in the env, or put a normaliser above the guard."


@dataclasses.dataclass
class Trainer:
    """What a trainer's guard can tell of its run."""

    name: str
    env_stats: Callable[[], dict[str, Any] | None] = lambda: None
    rate: str = "the learning rate"  # each setting as the trainer calls it, with its value
    entropy: str = "the entropy coefficient"  # empty if there is no such bonus
    built_in_cap: float = math.inf  # on log_std
    models: Callable[[], list[torch.nn.Module]] = list
    data: Callable[[], dict[str, Any]] = dict  # rows of "observation" and "reward", as learnt from
    wrappers: OuterWrappers | None = None
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # that a sweep may vary

    @classmethod
    def of_loop(cls, name: str, optimizer: torch.optim.Optimizer, env: object) -> "Trainer":
        """For a loop of which only the optimizer is known, and perhaps the env."""
        wrappers = None if env is None else OuterWrappers(env)
        return cls(name, wrappers=wrappers, settings={"lr": optimizer.param_groups[0].get("lr")})

    @property
    def suspects(self) -> str:
        """For a log_std that runs away."""
        return " or ".join(filter(None, [self.entropy, self.rate]))


class Evidence:
    """It is gathered only when something has gone wrong."""

    def __init__(self, trainer: Trainer, log_std: LogStd, names: dict[Tensor, str]) -> None:
        self._trainer, self._log_std, self._names = trainer, log_std, names
        self.state = ModelState(trainer.models, names)

    def verdict(self, counts: dict[str, Any] | None = None) -> str:
        """What is always known. `counts` are an env's, for a trainer that was given none."""
        verdict = env_verdict(self._trainer.env_stats() or counts)
        return "; ".join(filter(None, [verdict, self._log_std.course()]))

    def sure_cause(self) -> str | None:
        """A value that was bad before the update began, so that no line of it is to blame."""
        for field, rows in self._data().items():
            if what := first_non_finite(rows, field, rows=1):
                return f"The data that it learns from has {what}. {self.made_above(field)}"
        return self.state.spoilt_parameter()  # a bad buffer is as likely to be a victim

    def watch_wrappers(self) -> None:
        """Where the trainer cannot show its data, a wrapper may yet be caught in the act."""
        if self._trainer.wrappers and not self._data():
            self._trainer.wrappers.watch()

    def causes(
        self, source: Source | None, overflowed: bool, tracer: Tracer | None = None
    ) -> list[str]:
        """The `tracer` has seen the network's inputs, if the trainer cannot show its data."""
        largest_input = tracer.largest_input if tracer else (0.0, 0)
        if source is not None and came_from_outside(source):
            if level_of(root_of(source).value) == HUGE:
                return list(filter(None, [self._scale(True, False, largest_input)]))
            return [self.state.spoilt_buffer() or self.made_above("")]
        overflowed = is_overflow(source) if source else overflowed
        root = source and root_of(source)
        underflowed = bool(root and tracer and tracer.has_saturated and 0 in root.operands)
        is_domain_error = root and level_of(root.value) == NAN and 0 not in root.operands
        spread = (
            None if is_domain_error else self._log_std.cause(self._names, self._trainer.suspects)
        )
        has_ratio = source is not None and is_ratio(source)
        deeper = spread or self._scale(
            overflowed or underflowed, has_ratio or underflowed, largest_input
        )
        deeper = deeper or (self._growth() if overflowed else None)
        if not has_ratio:
            return [deeper] if deeper else []
        return [
            "That is PPO's ratio: the policy is far from the one that chose these actions.",
            deeper
            or "Try fewer epochs or a limit on the KL divergence, and check that the old "
            "log-probabilities belong to the stored actions.",
        ]

    def made_above(self, field: str, just_now: bool = False) -> str:
        """Who made a bad "observation" or "reward"; `just_now`, in the latest step."""
        wrappers = self._trainer.wrappers
        if self._trainer.env_stats() is None:
            return "It comes from the env, or from the code that prepares its data."
        makers = wrappers.makers(field, just_now) if wrappers else []
        if not (makers and (just_now or (wrappers and wrappers.caught is not None))):
            makers.append("the code that prepares the learner's data")
        return f"It was made above the guard, by {' or by '.join(makers)}."

    def _data(self) -> dict[str, Any]:
        try:
            return self._trainer.data()
        except Exception:  # a custom buffer or batch, whose run must go on all the same
            return {}

    def _scale(self, overflowed: bool, only_inputs: bool, traced: tuple[float, int]) -> str | None:
        data = self._data()
        element = f"Element {traced[1]} of the network's input"
        found = [] if data else [(traced[0], element, "observation")]
        for field, rows in data.items():
            found += [(size, name, field) for size, name in sizes(rows, field, np.max)]
        for size, name, field in sorted(found, reverse=True):
            counts = overflowed and not (only_inputs and field == "reward")
            if size >= (LARGE[field] if counts else _OVERFLOWING):
                return f"{name} reaches {size:.3g} as the network sees it. {NORMALISE}"
        return None

    def _growth(self) -> str | None:
        growth = self.state.growth()
        return growth and f"{growth} Lower {self._trainer.rate}, or clip the gradients."


def sizes(rows: object, root: str, over_rows: Callable[..., Any]) -> Iterator[tuple[float, str]]:
    """The size and name of the largest element of each field. Images are scaled, and left out."""
    for name, leaf in leaves(rows, root):
        array = as_numbers(leaf)
        if array is not None and array.size and array.itemsize > 1:
            size = np.asarray(over_rows(np.abs(array), axis=0))
            index = np.unravel_index(size.argmax(), size.shape)
            yield float(size[index]), element_name(name, index)
