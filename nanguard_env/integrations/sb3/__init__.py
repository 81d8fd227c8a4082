"""A Stable-Baselines3 callback that guards the learner, and logs the guard's counts."""

import contextlib
import statistics
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.sac.policies import LOG_STD_MAX

from ...batch.sub_envs import local_guards
from ...death.scene import Pass
from ...death.verdict import look
from ...errors import NanGuardError, NanGuardWarning, warn
from ...faults import Fault
from ...learner.evidence import Trainer
from ...learner.guard import LearnerGuard, at_bounds, stats_or_none
from ...libraries.sb3 import last_observations
from ...options import Directory
from ...origin.outer_wrappers import OuterWrappers, first_non_finite
from ...recovery import summary
from ...stack import is_a, layers
from .crash import listen, stop_listening
from .data import data_of
from .health import Health
from .line_search import LineSearch
from .scores import CleanReturns, EvaluationWatch, evaluation_callbacks, review_scoring
from .workers import Workers

__all__ = ["NanGuardCallback"]

_REFRESH_CALLS = 100  # a rollout may be one step, and `stats` may ask other processes
_RECENT_ACTIONS, _REVIEW_CALLS = 1000, 5000
_NO_OPTIMIZER = (
    "NanGuardCallback guards no learner here, because this {model} has no torch optimizer. SBX's "
    "models, which learn in JAX, have none. No bad gradient is skipped, and max_skips and "
    "max_log_std have no effect. The callback still logs the env's counts, and watches scores."
)


class NanGuardCallback(BaseCallback):
    """Skips bad gradients, watches log_std and scores, and logs figures under `nanguard/`.

    >>> from stable_baselines3 import PPO
    >>> from nanguard_env import guard
    >>> model = PPO("MlpPolicy", guard("Pendulum-v1"), n_steps=64)
    >>> _ = model.learn(64, callback=NanGuardCallback())
    """

    _refuses_scoring = True

    def __init__(
        self,
        *,
        max_skips: int = 10,
        max_log_std: float | None = None,
        record_dir: Directory | None = "nanguard_incidents",
    ) -> None:
        super().__init__()
        self._settings = max_skips, max_log_std, record_dir
        self._guard = LearnerGuard(Trainer(""), *self._settings)  # checks the settings
        self._actions: deque[Any] = deque(maxlen=_RECENT_ACTIONS)  # since the last refresh
        self._shares_at_bounds: deque[float] = deque(maxlen=_RECENT_ACTIONS)  # of each step
        self._figures: dict[str, Any] = {}
        self._refresh_at = 0
        self._evaluations: list[EvaluationWatch] = []

    def stats(self) -> dict[str, Any]:
        """The figures of the latest `learn`, as from `guard_optimizer`, with any named "causes"."""
        return self._guard.stats()

    def _on_training_start(self) -> None:
        model: Any = self.model
        _review(model)
        scoring = list(evaluation_callbacks(self.locals.get("callback")))
        for callback in scoring if self._refuses_scoring else ():
            review_scoring(callback)
        _review_normalizer(self.training_env)
        head = getattr(getattr(model, "actor", None), "log_std", None)
        self._has_log_std_head = isinstance(head, torch.nn.Module)  # SAC and its relatives
        self._wrappers = OuterWrappers(self.training_env)
        bonus = getattr(model, "ent_coef", 0)
        trainer = Trainer(
            type(model).__name__,
            lambda: stats_or_none(self.training_env),
            rate=f"learning_rate (now {model.lr_schedule(1.0):g})",
            entropy=f"ent_coef (now {bonus})" if bonus else "",
            built_in_cap=LOG_STD_MAX if self._has_log_std_head else float("inf"),
            models=lambda: [model.policy],
            data=lambda: data_of(model),
            wrappers=self._wrappers,
            settings={"learning_rate": model.lr_schedule(1.0)} | _settings_of(model),
        )
        self._guard.remove()
        self._guard = LearnerGuard(trainer, *self._settings)
        self._checks_steps = bool(self._wrappers.suspects and trainer.env_stats())
        self._health, self._review_at = Health(model), 0
        self._line_search = LineSearch(model, self._guard)
        listen(model, self._on_error)
        named = [*model.policy.named_parameters()]
        if getattr(model, "log_ent_coef", None) is not None:
            named.append(("log_ent_coef", model.log_ent_coef))
        optimizers = _optimizers(model)
        for optimizer in optimizers:
            self._guard.attach(optimizer, named)
        self._guards_learner = bool(optimizers)
        if not optimizers and not is_a(model, "sb3_contrib", "ARS"):  # which has no gradients
            warn(_NO_OPTIMIZER.format(model=type(model).__name__))
        if self._has_log_std_head and (cap := self._guard.cap) is not None:
            hold = model.actor.log_std.register_forward_hook(lambda *call: call[2].clamp(max=cap))
            self._guard.hooks.append(hold)
        self._has_box_actions = isinstance(model.action_space, spaces.Box)
        self._refresh_at = self._rollouts = 0
        self._is_on_policy = not hasattr(model, "replay_buffer")  # so it logs every nth rollout
        if not model.ep_info_buffer or not self.n_calls:  # as SB3 keeps its own from the last run
            self._clean = CleanReturns(getattr(model.ep_info_buffer, "maxlen", None) or 100)
        self._earlier_faults = _troubles(stats_or_none(self.training_env) or {})
        self._workers = Workers(self.training_env)
        self._stop_watching()
        self._evaluations = list(map(EvaluationWatch, scoring))

    def _on_step(self) -> bool:
        if self._checks_steps:
            self._check_step()
        if self._has_box_actions and "actions" in self.locals:  # ARS shows neither
            self._actions.append(self.locals["actions"])
        for row, info in enumerate(self.locals.get("infos", ())):
            if "episode" in info or "nanguard" in info:
                self._clean.see(row, info)
            if "nanguard" in info:
                self._refresh_at = 0
                self._workers.read()
        return True

    def _on_rollout_start(self) -> None:
        self._line_search.after_update()
        if (hunt := self._guard.diagnosis.hunt).tracer is not None:
            hunt.pause()

    def _on_rollout_end(self) -> None:
        if self.n_calls >= self._review_at:
            self._review_health()
        self._rollouts += 1
        period = self.locals.get("log_interval") if self._is_on_policy else None
        if self.n_calls >= self._refresh_at or (period and self._rollouts % period == 0):
            self._refresh()
        self._record()
        self._line_search.before_update()
        self._guard.diagnosis.hunt.resume()

    def _on_error(self, error: BaseException) -> bool:
        """Returns whether the run can go on."""
        try:
            if self._line_search.undo(error):
                return True
        except BaseException as ours:
            self._on_death(ours)
            raise
        self._on_death(error)
        return False

    def _on_death(self, error: BaseException) -> None:
        stop_listening(self.model)
        self._guard.diagnosis.hunt.end()
        self._wrappers.stop_watching()
        with _as_an_aside():
            seen = last_observations(self.model)
            last_pass = Pass(self.model.policy.predict, [seen], {"deterministic": True})
            if (death := look(error, [self.model.policy], last_pass)) is not None:
                if what := first_non_finite(seen, "observation", rows=1):
                    self._blame_wrappers("observation", what, "input")
                else:
                    self._guard.diagnosis.crash(death, self._guard.updates)
        with _as_an_aside():
            self._workers.release()
            if self._workers.notes:  # a local guard owes its own
                summary.owe((stats_or_none(self.training_env) or {}) | self._workers.notes)

    def _on_training_end(self) -> None:
        stop_listening(self.model)
        self._line_search.after_update()
        self._wrappers.stop_watching()
        self._refresh()
        self._record()
        self._guard.remove()
        self._stop_watching()
        self._workers.release()
        notes = [self._guard.summary_notes(), self._workers.notes]
        self._guard.leave_summary()
        for guard in local_guards(self.training_env):
            guard.leave_summary()
            notes.append(guard.summary_notes())
        figures = stats_or_none(self.training_env) or {}
        if self._guard.stats()["skipped"] or _troubles(figures) > self._earlier_faults:
            summary.tell(figures, *notes)
        else:
            summary.tell()

    def _check_step(self) -> None:
        """What the wrappers above the guard have made of the step."""
        for field, key in (("observation", "new_obs"), ("reward", "rewards")):
            if what := first_non_finite(self.locals.get(key), field, rows=1):
                self._checks_steps = False
                self._blame_wrappers(field, what, "input")
                if len(self._wrappers.makers(field, just_now=True)) > 1:
                    self._wrappers.watch(partial(self._blame_wrappers, field, what, "input.again"))
                return

    def _blame_wrappers(self, field: str, what: str, topic: str) -> None:
        diagnosis, detail = self._guard.diagnosis, f"the trainer got {what}"
        fault = Fault(
            "nan" if "NaN" in what else "inf", topic, detail=detail, step=self._guard.updates
        )
        diagnosis.warn_once(fault, causes=[diagnosis.evidence.made_above(field, just_now=True)])

    def _review_health(self) -> None:
        self._review_at = self.n_calls + min(max(self.n_calls // 4, _REFRESH_CALLS), _REVIEW_CALLS)
        with _as_an_aside():
            for fault, cause in self._health.problems(self._guard.updates):
                self._guard.diagnosis.warn_once(fault, causes=[cause])

    def _stop_watching(self) -> None:
        while self._evaluations:
            self._evaluations.pop().remove()

    def _refresh(self) -> None:
        self._refresh_at = self.n_calls + _REFRESH_CALLS
        self._workers.read()
        model: Any = self.model
        counts = stats_or_none(self.training_env) or {}
        figures: dict[str, float] = {k: v for k, v in counts.items() if isinstance(v, int)}
        figures |= {f"kind/{kind}": count for kind, count in counts.get("by_kind", {}).items()}
        figures |= {f"field/{name}": count for name, count in counts.get("by_field", {}).items()}
        if self._actions:
            squashed = hasattr(model, "rollout_buffer") and model.policy.squash_output
            space = model.action_space
            bounds = (-1.0, 1.0) if squashed else (space.low, space.high)
            is_at_bound = at_bounds(self._actions, *bounds).reshape(len(self._actions), -1)
            self._shares_at_bounds += is_at_bound.mean(axis=1).tolist()
            self._actions.clear()
        if self._shares_at_bounds:
            figures["actions_at_bound"] = statistics.fmean(self._shares_at_bounds)
        self._figures = figures
        latest = self._has_log_std_head and vars(model.actor.action_dist).get("distribution")
        if latest:  # the batch's mean: single states reach SAC's low cap in health
            self._guard.saw_log_std(latest.scale.detach().log().mean(dim=0))

    def _record(self) -> None:
        learners = self._guard.stats() if self._guards_learner else {}
        learners.pop("causes", None)
        for name, value in (self._figures | learners).items():
            # The console cuts long names short, and refuses two that end up alike.
            exclude = ("stdout", "log") if name.startswith("field/") else None
            self.logger.record(f"nanguard/{name}", value, exclude)
        if "faults" in self._figures:
            clean = self._clean.mean(self._figures["bridged"] + self._figures["cut"])
            if clean is not None:
                self.logger.record("rollout/ep_rew_mean_clean", clean)


@contextlib.contextmanager
def _as_an_aside() -> Iterator[None]:
    """A custom policy or buffer may not answer as SB3's own do, and the run matters more."""
    try:
        with torch.no_grad(), torch.random.fork_rng([]), np.errstate(all="ignore"):
            yield
    except NanGuardWarning:
        raise
    except Exception:
        return


def _troubles(figures: dict[str, Any]) -> int:
    return figures.get("faults", 0) + figures.get("outliers", 0)


def _settings_of(model: Any) -> dict[str, Any]:
    names = "ent_coef", "gamma", "batch_size", "n_steps", "n_epochs", "seed"
    return {name: getattr(model, name, None) for name in names}


def _optimizers(model: Any) -> list[torch.optim.Optimizer]:
    owners = [model, *model.policy.modules()]
    found = (value for owner in owners for value in vars(owner).values())
    return list(dict.fromkeys(one for one in found if isinstance(one, torch.optim.Optimizer)))


def _review(model: Any) -> None:
    """SB3's own PPO does not normalise the advantage of a lone sample. These two do."""
    names = {kind.__name__ for kind in type(model).__mro__}
    if names & {"MaskablePPO", "RecurrentPPO"} and model.normalize_advantage:
        samples = model.n_steps * model.n_envs
        if model.batch_size == 1 or samples % model.batch_size == 1:
            raise NanGuardError(
                f"batch_size={model.batch_size} leaves a last minibatch of one sample out of "
                f"n_steps * n_envs = {samples}. {type(model).__name__} divides its advantage by a "
                "standard deviation of NaN, so the first update would be NaN. Choose a batch_size "
                f"that divides {samples}, or pass normalize_advantage=False."
            )


def _review_normalizer(env: Any) -> None:
    """A VecNormalize that is loaded from a file shows the action space that it was saved with."""
    for layer in layers(env):
        is_stale = isinstance(layer, VecNormalize) and layer.action_space != layer.venv.action_space
        if is_stale and stats_or_none(layer.venv):
            warn(
                f"This VecNormalize was saved with actions in {layer.action_space}, but the "
                f"guarded env beneath it takes them in {layer.venv.action_space}, so each "
                "action is rescaled twice. To go on with a run from before the guard, pass "
                "normalize_actions=False to guard. For a new model, first set "
                "envs.action_space = envs.venv.action_space."
            )
