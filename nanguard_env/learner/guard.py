"""Keeps bad gradients out of torch optimizers. The guards for each trainer build on this."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import ledger
from ..compose import stats
from ..death import at_exit
from ..death.verdict import Death
from ..errors import NanGuardError
from ..faults import Fault, Kind
from ..libraries.torch import uncompiled_name
from ..options import Directory, finite, positive
from ..recovery import summary
from .announcer import Announcer, Tell
from .diagnosis import Diagnosis
from .evidence import Evidence, Trainer
from .gradients import HostSquares, dense, is_bad, limit, sum_of_squares
from .log_std import LogStd, is_log_std, is_raw_std
from .scaler import OverflowHook, Overflows, stepping_scaler

_SKIP_WINDOW = 100  # updates. The run stops once over half of them were skipped
_WRITES = 0  # stands for the optimizer of updates that have none
_REVIEW_PERIOD = 256  # updates, at most, between two looks at the parameters and buffers
IN_A_GRAPH = (
    "A CUDA graph runs no Python, so no guard can check or skip an update in one. To find a bad "
    "gradient, train without the graph, and without capturable=True. To keep the graph, guard "
    "only the env."
)
_BELOW_ZERO = (
    'If the policy uses it as it is, torch now refuses it with "std >= 0.0" or "Expected parameter '
    'scale", although nothing is NaN. Learn its logarithm instead, or clamp it after each step.'
)


def at_bounds(actions: ArrayLike, low: np.ndarray | float, high: np.ndarray | float) -> np.ndarray:
    """Which elements of these actions are at a bound, or within 0.1% of the range of one."""
    actions = np.asarray(actions, np.float64).reshape(-1, *np.shape(low))
    margin = np.nan_to_num(np.subtract(high, low, dtype=np.float64) / 1000, posinf=0.0)
    return (actions <= low + margin) | (actions >= high - margin)


def share_at_bounds(actions: ArrayLike, low: np.ndarray | float, high: np.ndarray | float) -> float:
    """It nears 1 before log_std overflows, but also for a sound policy, so it never warns."""
    return float(at_bounds(actions, low, high).mean())


def is_capturable(optimizer: Optimizer) -> bool:
    """Whether it was made for a CUDA graph."""
    return any(group.get("capturable") for group in optimizer.param_groups)


def is_being_captured(tensor: Tensor) -> bool:
    """Whether a CUDA graph is recording what is done to it, so that it must not be read."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def stats_or_none(env: object) -> dict[str, Any] | None:
    """The env's counts, or None if it is not guarded."""
    try:
        return stats(env)
    except ValueError:
        return None


class LearnerGuard:
    """Watches the optimizers of one learner."""

    def __init__(
        self,
        trainer: Trainer,
        max_skips: int,
        max_log_std: float | None,
        record_dir: Directory | None,
        tell: Tell | None = None,
    ) -> None:
        """`tell` takes the place of warning and raising."""
        self._trainer, self._owes_summary = trainer, tell is None  # or else a driver does
        self._max_skips = math.ceil(positive("max_skips", max_skips))
        self.cap = None if max_log_std is None else finite("max_log_std", max_log_std)
        self.log_std = LogStd(self.cap, trainer.built_in_cap)
        self.on_capture: Callable[[], object] = _refuse_capture  # of an update, in a CUDA graph
        self.hooks: list[RemovableHandle | OverflowHook] = []
        self.names: dict[Tensor, str] = {}
        self._announcer = announcer = Announcer(trainer, record_dir, tell)
        evidence = Evidence(trainer, self.log_std, self.names)
        self.diagnosis = Diagnosis(evidence, announcer)
        self._history, self._hunt = announcer.history, self.diagnosis.hunt
        self._squares = HostSquares()
        self._log_std_outputs: list[Tensor] = []
        self.updates, self._review_at, self._counts = 0, 0, {"skipped": 0}
        self._owed: dict[str, Any] = announcer.notes
        self._withheld: list[tuple[Tensor, Tensor]] = []  # the gradients of a skipped step
        self._streaks: dict[int, int] = {}
        self._overflows: dict[int, Overflows] = defaultdict(Overflows)
        self._recent_skips: deque[int] = deque()

    def stats(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"updates": self.updates, **self._counts}
        figures["causes"] = list(self._announcer.causes)
        norm = self._history[-1][1] if self._history else math.nan
        latest = {"grad_norm": norm, "log_std": self.log_std.latest}
        return figures | {name: value for name, value in latest.items() if math.isfinite(value)}

    def summary_notes(self) -> dict[str, Any]:
        """What a summary says of this learner."""
        return self._owed

    def leave_summary(self) -> None:
        """Leave the skips so far to another's summary."""
        summary.forget(self._owed)

    def remove(self) -> None:
        self._hunt.end()
        at_exit.learners.pop(id(self), None)
        while self.hooks:
            self.hooks.pop().remove()

    def attach(self, optimizer: Optimizer, named: Iterable[tuple[str, Tensor]]) -> None:
        """Check the gradients before each of the optimizer's steps."""
        self.names.update({parameter: uncompiled_name(name) for name, parameter in named})
        names = {
            p: self.names.get(p, "") for group in optimizer.param_groups for p in group["params"]
        }
        own = [p for p, name in names.items() if is_log_std(name)]
        self.log_std.parameters += own
        self.diagnosis.evidence.state.optimizers.append(optimizer)
        at_exit.learners[id(self)] = self.diagnosis
        self.hooks.append(optimizer.register_step_pre_hook(self._before_step))
        self.hooks.append(optimizer.register_step_post_hook(self._after_step))
        self.hooks.append(OverflowHook(optimizer, self._instead_of_step))
        if own and (cap := self.cap) is not None:

            def hold(*_: object) -> None:
                for parameter in own:
                    parameter.data.clamp_(max=cap)

            hold()
            self.hooks.append(optimizer.register_step_post_hook(hold))
        if raw := [p for p, name in names.items() if is_raw_std(name, p)]:
            self.hooks.append(optimizer.register_step_post_hook(lambda *_: self._check_std(raw)))

    def saw_log_std(self, *outputs: Tensor) -> None:
        """For a policy whose network outputs log_std. It is read at the next step's sync."""
        self._log_std_outputs = list(outputs)

    def saw_write(self, undone: Death | None) -> None:
        """For an update that no optimizer has made. It was `undone` if it spoilt the weights."""
        self.updates += 1
        if undone is None:
            self._streaks[_WRITES] = 0
        else:
            self.diagnosis.bad_write(undone, self.updates, self._count_skip(_WRITES))

    def _before_step(self, optimizer: Optimizer, args: tuple, kwargs: dict) -> Any:
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if closure is None:
            self._screen(optimizer)
            return None
        good_losses = []

        def screened() -> Any:
            loss = closure()
            if self._screen(optimizer):
                good_losses.append(loss)
            elif good_losses and loss is not None:
                return max(good_losses)  # a line search backs off from that, and dies on NaN
            return loss

        return args[:1], {**kwargs, "closure": screened}

    def _after_step(self, *_: object) -> None:
        """The script may read the gradients, as it could have without the guard."""
        while self._withheld:
            parameter, gradient = self._withheld.pop()
            parameter.grad = gradient

    def _instead_of_step(self, optimizer: Optimizer) -> None:
        self._screen(optimizer)
        self._after_step()

    def _screen(self, optimizer: Optimizer) -> bool:
        parameters, gradients, self._withheld = [], [], []
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if (gradient := parameter.grad) is not None:
                    parameters.append(parameter)
                    gradients.append(gradient)
        scaler = stepping_scaler(optimizer)  # which leaves a fused optimizer to unscale
        scale = None if scaler is None else getattr(optimizer, "grad_scale", None)
        if self.admits(parameters, gradients, optimizer, scaler, scale):
            return True
        for parameter in parameters:
            parameter.grad = None  # optimizers leave such a parameter, and its state, alone
        self._withheld = list(zip(parameters, gradients, strict=True))
        return False

    def admits(
        self,
        parameters: list[Any],
        gradients: list[Any],
        optimizer: Optimizer | None = None,
        scaler: GradScaler | None = None,
        scale: Tensor | float | None = None,
    ) -> bool:
        """Whether to apply these gradients. `scale` is a factor of the scaler's that they hold.

        An overflow that is normal for the scaler is admitted, since the scaler skips it.
        """
        if not gradients:
            return True
        if is_being_captured(gradients[0]):
            self.on_capture()
            return True
        watched, self._log_std_outputs = self._log_std_outputs or self.log_std.parameters, []
        state = self._screen_state(bool(watched)) if self.updates >= self._review_at else None
        total = None if state or scale is not None else self._squares.of(parameters, gradients)
        if total is None:
            total, log_stds = self._read(gradients, scale, watched, state or [])
        else:
            log_stds = list(map(_largest, watched))
        norm = math.sqrt(abs(total))
        is_running_away = bool(log_stds) and self.log_std.is_running_away(max(log_stds))
        self._history.append((self.updates + 1, norm, self.log_std.latest))
        if is_running_away:
            self._warn_of_log_std()
        self.updates += 1
        stream = id(optimizer)
        if not norm <= limit(gradients[0], optimizer):
            gradients = list(map(dense, gradients))
            if bad := [at for at, one in enumerate(gradients) if is_bad(one, optimizer, scale)]:
                if scaler and not math.isfinite(norm) and self._overflows[stream].is_normal(scaler):
                    return True
                self._skip(parameters, gradients, bad, stream)
                return False
        self._streaks[stream] = 0
        self._overflows.pop(stream, None)
        if self._hunt.is_on:
            self._hunt.after_update()
        return True

    def _read(
        self, gradients: list[Tensor], scale: Any, watched: list[Tensor], state: list[Tensor]
    ) -> tuple[float, list[float]]:
        """The sum of squares and each log_std, in one device sync. It reviews a bad `state`."""
        squares = sum_of_squares(gradients)
        if scale is not None:
            squares = squares / scale / scale
        if not (watched or state):
            return squares.item(), []
        peaks = [values.data.max().to(squares.device) for values in [*watched, *state]]
        total, *log_stds = torch.stack([squares, *peaks]).tolist()
        if state and not math.isfinite(log_stds.pop()):
            self.diagnosis.review(self.updates)
        return total, log_stds

    @torch.compiler.disable
    def _screen_state(self, has_log_std: bool) -> list[Tensor]:
        self._announcer.begin()
        if has_log_std and self.cap is not None:
            ledger.enter(capped={self._trainer.name: ""})
        self._review_at += min(self.updates + 1, _REVIEW_PERIOD)
        return self.diagnosis.evidence.state.screen()

    def _warn_of_log_std(self) -> None:
        if "log_std" not in self.diagnosis.said:
            highest = max(self.log_std.parameters, key=lambda one: one.max().item(), default=None)
            name = "log_std" if highest is None else self.names[highest]
            detail = f"the policy's {name} has reached {self.log_std.latest:.3g}"
            fault = Fault("magnitude", "log_std", detail=detail, step=self.updates)
            self.diagnosis.warn_once(fault, self.log_std.outlook(self._trainer.suspects))

    def _check_std(self, parameters: list[Tensor]) -> None:
        """After the step, since the next forward pass may not get as far as another."""
        if is_being_captured(parameters[0]):
            return
        for parameter in parameters if "std" not in self.diagnosis.said else ():
            if (lowest := parameter.data.min().item()) <= 0:
                detail = f"the policy's {self.names[parameter]} has fallen to {lowest:.3g}"
                fault = Fault("magnitude", "std", detail=detail, step=self.updates)
                self.diagnosis.warn_once(fault, _BELOW_ZERO)

    @torch.compiler.disable  # a compiled step cannot trace the writing of a file
    def _skip(
        self, parameters: list[Any], gradients: list[Any], bad: list[int], stream: int
    ) -> None:
        fatal_skips = self._count_skip(stream)
        first = gradients[bad[0]]
        kind: Kind = "inf" if first.isinf().any() else "magnitude"
        kind = "nan" if first.isnan().any() else kind
        name = self.names.get(parameters[bad[0]], f"parameter {bad[0]} {tuple(first.shape)}")
        state = {"nan": "NaN", "inf": "infinite", "magnitude": "too large for the optimizer"}[kind]
        others = f", and {len(bad) - 1} more of the {len(gradients)} are bad too" if bad[1:] else ""
        if overflows := self._overflows.get(stream):
            others += f", with the gradient scaler's scale down to {overflows.scale:.2g},"
        detail = f"the gradient of {name} is {state}{others}"
        fault = Fault(kind, f"gradient.{name}", detail=detail, step=self.updates)
        self.diagnosis.bad_gradient(fault, [gradients[at] for at in bad], fatal_skips)

    def _count_skip(self, stream: int) -> int:
        """Returns how many recent updates were skipped, if that ends the run, and otherwise 0."""
        self._counts["skipped"] += 1
        ledger.enter(counts={"skipped": 1})
        self._owed["skipped"] = self._counts["skipped"]
        if self._owes_summary:
            summary.owe(self._owed)
        streak = self._streaks[stream] = self._streaks.get(stream, 0) + 1
        self._recent_skips.append(self.updates)
        while self._recent_skips[0] <= self.updates - _SKIP_WINDOW:
            self._recent_skips.popleft()
        recent = len(self._recent_skips)
        is_fatal = streak >= self._max_skips or recent > max(_SKIP_WINDOW / 2, self._max_skips)
        return recent if is_fatal else 0


def _largest(values: Tensor) -> float:
    """For a few of them, Python is quicker than torch."""
    if values.ndim != 1 or values.numel() > 64:
        return values.data.max().item()
    numbers = values.tolist()
    return math.nan if math.isnan(sum(numbers)) else max(numbers)


def _refuse_capture() -> None:
    raise NanGuardError(f"This guarded optimizer is being captured. {IN_A_GRAPH}")
