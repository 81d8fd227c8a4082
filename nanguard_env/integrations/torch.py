"""Keeps bad gradients out of a torch optimizer."""

from typing import Any

import torch

from ..learner.evidence import Trainer
from ..learner.guard import IN_A_GRAPH, LearnerGuard, is_capturable, stats_or_none
from ..libraries.torch import uncompiled
from ..options import Directory

__all__ = ["OptimizerGuard", "guard_optimizer"]


class OptimizerGuard:
    """Watches an optimizer. Get one from `guard_optimizer`."""

    def __init__(self, guard: LearnerGuard) -> None:
        self._learner = guard

    def stats(self) -> dict[str, Any]:
        """Counts of "updates" and "skipped" ones, "grad_norm", "log_std", and named "causes"."""
        return self._learner.stats()

    def remove(self) -> None:
        """Take the hooks off again."""
        self._learner.remove()


def guard_optimizer(
    optimizer: torch.optim.Optimizer,
    model: torch.nn.Module | None = None,
    *,
    env: object = None,
    max_skips: int = 10,
    max_log_std: float | None = None,
    record_dir: Directory | None = "nanguard_incidents",
) -> OptimizerGuard:
    """Make `optimizer.step()` skip any gradient that is not finite, or would overflow its state.

    `model` supplies the parameters' names, and its `log_std` parameter if it has one. A guarded
    `env` lets a message say whose fault it is. `max_skips` skips in a row raise NanGuardError.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> guard_optimizer(optimizer, model).stats()["skipped"]
    0
    """
    optimizer = _torchs_own(optimizer)
    if is_capturable(optimizer):
        raise TypeError(f"This optimizer has capturable=True. {IN_A_GRAPH}")
    named = list(model.named_parameters()) if model is not None else []
    owner = optimizer if model is None else uncompiled(model)
    trainer = Trainer.of_loop(type(owner).__name__, optimizer, env)
    trainer.env_stats = lambda: stats_or_none(env)
    trainer.models = lambda: [] if model is None else [model]
    watch = LearnerGuard(trainer, max_skips, max_log_std, record_dir)
    watch.attach(optimizer, named)
    if max_log_std is not None and not watch.log_std.parameters:
        raise ValueError("max_log_std needs a model with a parameter named like 'log_std'.")
    return OptimizerGuard(watch)


def _torchs_own(given: object) -> torch.optim.Optimizer:
    """Tianshou and others keep it within an object of their own."""
    own = getattr(given, "__dict__", {}).values()
    inner = [one for one in own if isinstance(one, torch.optim.Optimizer)]
    if isinstance(given, torch.optim.Optimizer):
        return given
    if len(inner) != 1:
        raise TypeError(
            "guard_optimizer takes a torch.optim.Optimizer, or an object that holds exactly one. "
            f"This is a {type(given).__name__}, which holds {len(inner)}."
        )
    return inner[0]
