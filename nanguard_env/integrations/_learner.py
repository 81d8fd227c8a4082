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

from ..checks import Fault, Kind
from ..compose import stats
from ..errors import NanGuardError, printable, warn
from ..incidents import Folder, Incident, LearnerResponse, circumstances
from ..options import Directory, Options, finite, positive
from ..recovery import summary
from ._gradients import dense, is_bad, limit, sum_of_squares
from ._scaler import Overflows, register_overflow_hook, stepping_scaler

LOG_STD_ALARM = 5.0
"""A standard deviation of 150, for actions of size 1. The variance overflows near 44."""
_HISTORY, _SKIP_WINDOW = 500, 100


def share_at_bounds(actions: ArrayLike, low: np.ndarray | float, high: np.ndarray | float) -> float:
    """The share of action elements that are at a bound, or within 0.1% of the range of one."""
    actions = np.asarray(actions, np.float64).reshape(-1, *np.shape(low))
    margin = np.nan_to_num(np.subtract(high, low, dtype=np.float64) / 1000, posinf=0.0)
    return float(np.mean((actions <= low + margin) | (actions >= high - margin)))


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
        name: str,
        env_stats: Callable[[], dict[str, Any] | None],
        max_skips: int,
        max_log_std: float | None,
        record_dir: Directory | None,
        suspects: str = "the entropy coefficient or the learning rate",
        built_in_cap: float = math.inf,
        tell: Callable[[str, str | None, bool], None] | None = None,
    ) -> None:
        """`tell(message, incident, is_fatal)` takes the place of warning and raising."""
        self._name, self._env_stats, self._suspects = name, env_stats, suspects
        self._max_skips = math.ceil(positive("max_skips", max_skips))
        self.cap = None if max_log_std is None else finite("max_log_std", max_log_std)
        self._alarm = min(LOG_STD_ALARM, 0.75 * built_in_cap, self.cap or math.inf)
        quotas = Options.max_incidents, Options.max_disk_mb
        self._folder = None if record_dir is None else Folder(record_dir, *quotas)
        self.hooks: list[RemovableHandle] = []
        self.names: dict[Tensor, str] = {}
        self.log_std_parameters: list[Tensor] = []
        self._log_std_outputs: list[Tensor] = []
        self._first_log_std = self._log_std = math.nan
        self._updates, self._counts = 0, {"skipped": 0}
        self._streaks: dict[int, int] = {}
        self._overflows: dict[int, Overflows] = defaultdict(Overflows)
        self._recent_skips: deque[int] = deque()
        self._history: deque[tuple[int, float, float]] = deque(maxlen=_HISTORY)
        self._announced: set[str] = set()
        self._tell = tell or _warn_or_raise

    def stats(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"updates": self._updates, **self._counts}
        norm = self._history[-1][1] if self._history else math.nan
        latest = {"grad_norm": norm, "log_std": self._log_std}
        return figures | {name: value for name, value in latest.items() if math.isfinite(value)}

    def leave_summary(self) -> None:
        """Leave the skips so far to another's summary."""
        summary.forget(self._counts)

    def remove(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()

    def attach(self, optimizer: Optimizer, named: Iterable[tuple[str, Tensor]]) -> None:
        """Check the gradients before each of the optimizer's steps."""
        self.names.update({parameter: name.replace("_orig_mod.", "") for name, parameter in named})
        own = [p for p in _parameters(optimizer) if _is_log_std(self.names.get(p, ""))]
        self.log_std_parameters += own
        self.hooks.append(optimizer.register_step_pre_hook(self._before_step))
        self.hooks.append(register_overflow_hook(optimizer, self._screen))
        if own and (cap := self.cap) is not None:

            def hold(*_: object) -> None:
                for parameter in own:
                    parameter.data.clamp_(max=cap)

            hold()
            self.hooks.append(optimizer.register_step_post_hook(hold))

    def saw_log_std(self, *outputs: Tensor) -> None:
        """For a policy whose network outputs log_std. It is read at the next step's sync."""
        self._log_std_outputs = list(outputs)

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

    def _screen(self, optimizer: Optimizer) -> bool:
        parameters = [p for p in _parameters(optimizer) if p.grad is not None]
        scaler = stepping_scaler(optimizer)  # which leaves a fused optimizer to unscale
        scale = None if scaler is None else getattr(optimizer, "grad_scale", None)
        if self.admits(parameters, [p.grad for p in parameters], optimizer, scaler, scale):
            return True
        for parameter in parameters:
            parameter.grad = None  # optimizers leave such a parameter, and its state, alone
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
        watched, self._log_std_outputs = self._log_std_outputs or self.log_std_parameters, []
        squares = sum_of_squares(gradients)
        if scale is not None:
            squares = squares / scale / scale
        if watched:  # read together, in one device sync
            peaks = [values.data.max().to(squares.device) for values in watched]
            total, *log_stds = torch.stack([squares, *peaks]).tolist()
        else:
            total, log_stds = squares.item(), []
        norm = math.sqrt(abs(total))
        if log_stds:
            self._note_log_std(max(log_stds))
        self._updates += 1
        self._history.append((self._updates, norm, self._log_std))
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
        return True

    def _note_log_std(self, value: float) -> None:
        self._log_std = value
        if math.isnan(self._first_log_std):
            self._first_log_std = value
        if value >= max(self._alarm, self._first_log_std + 1) and "log_std" not in self._announced:
            detail = f"the policy's log_std has reached {value:.3g}"
            outlook = (
                f"It is held at max_log_std, but something pushes it up: lower {self._suspects}."
                if self.cap is not None and value >= self.cap
                else "Its actions are turning into noise at the bounds, and it will go on to "
                f"overflow or stick at its cap. Lower {self._suspects}, or pass max_log_std=2."
            )
            self._announce(Fault("magnitude", "log_std", detail=detail), outlook, "warned")

    @torch.compiler.disable  # a compiled step cannot trace the writing of a file
    def _skip(
        self, parameters: list[Any], gradients: list[Any], bad: list[int], stream: int
    ) -> None:
        self._counts["skipped"] += 1
        if self._tell is _warn_or_raise:  # otherwise the trainer's driver has the summary
            summary.owe(self._counts)
        streak = self._streaks[stream] = self._streaks.get(stream, 0) + 1
        self._recent_skips.append(self._updates)
        while self._recent_skips[0] <= self._updates - _SKIP_WINDOW:
            self._recent_skips.popleft()

        first = gradients[bad[0]]
        kind: Kind = "inf" if first.isinf().any() else "magnitude"
        kind = "nan" if first.isnan().any() else kind
        name = self.names.get(parameters[bad[0]], f"parameter {bad[0]} {tuple(first.shape)}")
        state = {"nan": "NaN", "inf": "infinite", "magnitude": "too large for the optimizer"}[kind]
        others = f", and {len(bad) - 1} more of the {len(gradients)} are bad too" if bad[1:] else ""
        if overflows := self._overflows.get(stream):
            others += f", with the gradient scaler's scale down to {overflows.scale:.2g},"
        fault = Fault(kind, f"gradient.{name}", detail=f"the gradient of {name} is {state}{others}")
        recent = len(self._recent_skips)
        if streak >= self._max_skips or recent > max(_SKIP_WINDOW / 2, self._max_skips):
            consequence = (
                f"{recent} recent updates were skipped, and skipping never recovers, so the run "
                "stops here, before any such gradient reaches the weights. If the env is clean, "
                f"lower {self._suspects}."
            )
            self._announce(fault, consequence, "raised")
        elif kind not in self._announced:
            consequence = "The update was skipped, and more like it are counted."
            self._announce(fault, consequence, "skipped")

    @torch.compiler.disable
    def _announce(self, fault: Fault, consequence: str, response: LearnerResponse) -> None:
        self._announced.add(fault.field if fault.field == "log_std" else fault.kind)
        detail = f"{fault.detail} at update {self._updates:,}. Verdict: {self._verdict()}"
        fault = Fault(fault.kind, fault.field, detail=detail, step=self._updates)
        path, pointer = None, ""
        if self._folder is not None and self._folder.admits(fault, response == "raised"):
            coming = [(self._updates + 1, math.nan, self._log_std)] if response == "warned" else []
            rows = [*self._history, *coming]
            history = dict(zip(("update", "grad_norm", "log_std"), np.array(rows).T, strict=True))
            if np.isnan(history["log_std"]).all():
                del history["log_std"]
            incident = Incident([fault], response, self._name, **circumstances(), history=history)
            if path := self._folder.save(incident):
                pointer = f"\nIncident: {path}\nNext: {incident.command()}"
        message = f"In the learner, {detail}. {consequence}{pointer}"
        self._tell(printable(message), path, response == "raised")

    def _verdict(self) -> str:
        env = self._env_stats()
        if env is None:
            verdict = "the env is not guarded, so it cannot be ruled out"
        elif env["faults"]:
            verdict = (
                f"the env had {env['faults']:,} faults in {env['steps']:,} steps, "
                "which the guard kept from the learner"
            )
        else:
            verdict = f"the env's output was finite for all {env['steps']:,} steps"
        first, now = self._first_log_std, self._log_std
        if math.isfinite(first):
            moved = "rose" if now > first + 0.05 else "went"
            verdict += f"; log_std {moved} from {round(first, 1) + 0:g} to {round(now, 1) + 0:g}"
        return verdict


def _warn_or_raise(message: str, path: str | None, fatal: bool) -> None:
    if fatal:
        raise NanGuardError(message)
    warn(message)


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_log_std(name: str) -> bool:
    return name.rpartition(".")[2].replace("_", "").lower().endswith("logstd")
