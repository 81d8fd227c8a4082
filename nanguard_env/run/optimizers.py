"""Each torch optimizer gets the learner's guard at its first step, unless it has one."""

import functools
import sys
import traceback
from typing import Any

import torch
from torch.optim import Optimizer

from ..batch.sub_envs import local_guards
from ..death.scene import Scene
from ..learner.evidence import Trainer
from ..learner.gradients import sum_of_squares
from ..learner.guard import (
    IN_A_GRAPH,
    LearnerGuard,
    is_being_captured,
    is_capturable,
    stats_or_none,
)
from ..learner.scaler import guard_count
from ..recovery import Stats, total
from . import reasons
from .guards import every
from .hooks import settings

_OURS = "_nanguard_in_place"  # an optimizer's pickle leaves out such attributes


def before_step(optimizer: Optimizer) -> None:
    """torch calls this ahead of the optimizer's own hooks, so a new guard sees this very step."""
    own, guards = vars(optimizer), guard_count(optimizer)
    if _OURS not in own:
        if not guards:
            own[_OURS] = _guard(optimizer)
    elif guards > 1 and own[_OURS] is not None:  # another has come since, with its own options
        own.pop(_OURS).remove()


def step_with_scaler(original: Any, scaler: Any, optimizer: Any, *args: Any, **named: Any) -> Any:
    """A guard must be there before a scaler's step, to tell its ordinary overflows from faults."""
    if isinstance(optimizer, Optimizer) and not (
        _OURS in vars(optimizer) or guard_count(optimizer)
    ):
        before_step(optimizer)
        return torch.amp.GradScaler.step(scaler, optimizer, *args, **named)  # now it is wrapped
    return original(scaler, optimizer, *args, **named)


def leave(optimizer: object) -> None:
    """Its gradients are screened elsewhere."""
    vars(optimizer)[_OURS] = None


@torch.compiler.disable
def _guard(optimizer: Optimizer) -> LearnerGuard | None:
    parameters = [one for group in optimizer.param_groups for one in group["params"]]
    with reasons.or_unguarded(type(optimizer).__name__):
        if is_capturable(optimizer) or is_being_captured(parameters[0]):
            raise TypeError(IN_A_GRAPH)
        if gradients := [one.grad for one in parameters if one.grad is not None]:
            sum_of_squares(gradients).item()  # which not every kind of tensor allows
        scene = Scene(reversed([*traceback.walk_stack(sys._getframe())]))  # noqa: SLF001
        owners, env = _owners(scene, set(parameters)), scene.nearest_env()
        trainer = Trainer.of_loop(_name(optimizer, owners), optimizer, env)
        trainer.env_stats = lambda: _env_stats(env)
        trainer.models = lambda: [one for one in owners.values() if not torch.is_tensor(one)]
        guard = LearnerGuard(trainer, **settings["learner"])
        guard.on_capture = functools.partial(reasons.tell, type(optimizer).__name__, IN_A_GRAPH)
        guard.attach(optimizer, _named_parameters(owners))
        return guard
    return None


def _owners(scene: Scene, parameters: set[torch.Tensor]) -> dict[str, Any]:
    """The models and the lone parameters that it steps, by the script's names for them."""
    owners: dict[str, Any] = {}
    for name, one in scene.weights():
        if own := parameters & ({one} if torch.is_tensor(one) else {*one.parameters()}):
            owners[f"{name}_{len(owners)}" if name in owners else name] = one
            parameters = parameters - own
    return owners


def _name(optimizer: Optimizer, owners: dict[str, Any]) -> str:
    names = [type(one).__name__ if name == "self" else name for name, one in owners.items()]
    return " of ".join(filter(None, [type(optimizer).__name__, " and ".join(names[:3])]))


def _named_parameters(owners: dict[str, Any]) -> list[tuple[str, torch.Tensor]]:
    named: list[tuple[str, torch.Tensor]] = []
    for name, one in owners.items():
        prefix = name if len(owners) > 1 else ""
        named += [(name, one)] if torch.is_tensor(one) else one.named_parameters(prefix)
    return named


def _env_stats(env: object) -> Stats | None:
    """Those of all the envs of this process, since nothing says which one it learns from."""
    counts = [guard.stats() for guard in list(every)]
    if not any(guard in every for guard in local_guards(env)):  # as when it has workers
        counts += filter(None, [stats_or_none(env)])
    return total(counts) if counts else None
