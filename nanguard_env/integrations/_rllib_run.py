"""One process's part in a guarded RLlib run: as env runner, learner, driver, or all three."""

import contextlib
import functools
import multiprocessing
import time
from pathlib import Path
from typing import Any

from ray.rllib.algorithms import Algorithm, AlgorithmConfig
from ray.rllib.core.learner import Learner
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.policy import Policy

from ..compose import guard
from ..core.guard import Guard, guard_of, wrapping_guard
from ..core.listeners import fatal_message
from ..death import verdict
from ..errors import warn
from ..incidents import Folder, private_file
from ..learner.evidence import Trainer
from ..learner.guard import LearnerGuard
from ..libraries import ray
from ..recovery import FaultEvent, News, total
from .rllib.driver import Driver
from .rllib.learner import LearnerWatch, PolicyWatch, Watch
from .rllib.mailbox import Mailbox
from .rllib.scores import Scores

_SWEPT = "lr", "actor_lr", "critic_lr", "entropy_coeff", "gamma", "seed"
_PERIOD = 0.5  # seconds between routine trips to the mailbox
# Kept on the algorithm, a runner and a policy, because `of` gives a driver's hooks a new Run.
_DRIVER, _SCORES, _WATCH = "_nanguard_driver", "_nanguard_scores", "_nanguard_watch"


class Run:
    """Saved checkpoints call `of` and the methods that RLlib's hooks forward to, so they stay."""

    _runs: dict[str, "Run"] = {}

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "Run":
        if settings["token"] not in cls._runs:
            cls._runs[settings["token"]] = cls(settings)
        return cls._runs[settings["token"]]

    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self._options = settings, settings["options"]
        self._mailbox = Mailbox(settings["token"])
        self._guards: list[Guard] = []
        self._watches: dict[Any, Watch] = {}
        self._runner: Any = None
        self._due: dict[str, float] = {}
        self._driver: Driver | None = None
        self._learner_gave_up = False

    # The env runner's part.

    def guard_env(self, env: object, given: object, context: dict[str, Any]) -> object:
        if wrapping_guard(env) is None:
            is_own_class = type(getattr(env, "unwrapped", None)) is given
            env = guard(env, **self._options)
            if is_own_class:
                guard_of(env).recipe.built_with(dict(context))
            elif isinstance(given, str):
                guard_of(env).recipe.named_as(given)
        # An async vector env's worker has no connection to Ray.
        if not multiprocessing.current_process().name.startswith("Worker<"):
            self.adopt(guard_of(env))
        return env

    def adopt(self, guard: Guard) -> None:
        """From now on the driver speaks for this guard of a runner's env."""
        self._guards.append(guard)
        guard.listen(self._heard_fault)
        guard.leave_telling(self._heard_news)

    def on_environment_created(self, *, env_runner: EnvRunner, **_: object) -> None:
        self._runner = env_runner
        scores = Scores(lambda text: self._send("", news=News(text, text)))
        if vars(env_runner).setdefault(_SCORES, scores) is scores:
            ray.on_failure_to_sample(env_runner, self._heard_error)
        self._post_env_counts()  # so that the driver that is being built claims this runner

    def on_sub_environment_created(self, *, worker: EnvRunner, **_: object) -> None:
        self.on_environment_created(env_runner=worker)

    def on_episode_end(self, *, env_runner: Any = None, worker: Any = None, **given: Any) -> None:
        runner = env_runner or worker
        if scores := vars(runner).get(_SCORES):
            scores.on_episode_end(runner, **given)

    def on_sample_end(self, **_: object) -> None:
        if self._guards and self._is_due("envs"):
            self._post_env_counts()

    def _heard_fault(self, event: FaultEvent) -> None:
        path, fatal = event.path, event.decision.is_fatal
        self._post_env_counts()
        if fatal or path:
            self._send(fatal_message(event) if fatal else "", path, fatal)
        for bug in event.bugs.values() if path else ():
            bug.follow(lambda _: self._send("", path))  # the driver's copy gets the origin too
        if fatal and self._runner is not None and self._driver is None:
            ray.exit_at_once_on_failure(self._runner)

    def _heard_error(self, error: Exception) -> None:
        if (death := verdict.look(error)) is not None:
            death.env = death.env or total(one.stats() for one in self._guards)
            text = verdict.message(death)
            self._heard_news(News(text, verdict.TOPIC))

    def _heard_news(self, news: News) -> None:
        if self._driver is not None:  # now: an iteration can last long enough for the run to die
            self._driver.inbox.read(news)
        else:
            self._send("", news=news)

    def _post_env_counts(self) -> None:
        self._mailbox.post("envs", total(one.stats() for one in self._guards))

    # The learner's part. It never raises: that would only kill, or hang, IMPALA's learner thread.

    def watch_learner(self, learner: Learner) -> LearnerWatch:
        watch = self._watches[learner] = LearnerWatch(learner, self._make_guard, self._after_update)
        self._post_learner_figures()  # so that the driver that is being built claims this learner
        return watch

    def on_create_policy(self, *, policy: Policy, **_: object) -> None:
        # RLlib calls this again for every policy whenever it adds one.
        if ray.policy_optimizers(policy) and _WATCH not in vars(policy):
            ray.keep_sampler_out_of_loss(policy)
            watch = PolicyWatch(policy, self._make_guard, self._after_update)
            self._watches[policy] = vars(policy)[_WATCH] = watch

    def on_learn_on_batch(self, *, policy: Policy, train_batch: dict, **_: object) -> None:
        if watch := vars(policy).get(_WATCH):
            watch.saw_batch(train_batch)

    def _make_guard(self, config: AlgorithmConfig, **known: Any) -> LearnerGuard:
        def named(*names: str) -> str:
            return " or ".join(f"{n} (now {config.get(n)})" for n in names if config.get(n))

        rate = named("lr", "actor_lr", "critic_lr") or Trainer.rate
        settings = self._settings
        trainer = Trainer(settings["name"], self._env_counts, rate, named("entropy_coeff"), **known)
        trainer.settings = {name: config.get(name) for name in _SWEPT}
        limits = settings["max_skips"], settings["max_log_std"]
        return LearnerGuard(trainer, *limits, self._options["record_dir"], self._heard_learner)

    def _heard_learner(self, message: str, path: str | None, fatal: bool) -> None:
        self._post_learner_figures()
        if self._driver is not None and not fatal:
            warn(message)  # now: an iteration can last long enough for the run to die
        elif not self._learner_gave_up:
            self._send(message, path, fatal)
        self._learner_gave_up |= fatal

    def _after_update(self) -> None:
        if self._is_due("learners"):
            self._post_learner_figures()

    def _post_learner_figures(self) -> None:
        self._mailbox.post("learners", _combined([w.figures() for w in self._watches.values()]))

    def _send(
        self, message: str, path: str | None = None, fatal: bool = False, news: News | None = None
    ) -> None:
        """The driver warns of each `message`, and of `news` that no other runner has sent."""
        files = _files_of(path) if path and Path(path).exists() else {}
        self._mailbox.send(message=message, path=path, fatal=fatal, news=news, **files)
        self._due["letters"] = 0

    # The driver's part.

    def on_algorithm_init(self, *, algorithm: Algorithm, **_: object) -> None:
        del self._runs[self._settings["token"]]  # another algorithm gets another
        self._mailbox.become_driver()
        self._mailbox.take()  # those of a build that failed
        limits = self._options["max_incidents"], self._options["max_disk_mb"]
        folder = Folder(self._settings["driver_dir"] or "nanguard_incidents", *limits)
        is_due = functools.partial(self._is_due, "letters")
        self._driver = Driver(algorithm, self._mailbox, folder, is_due, self._figures)
        vars(algorithm)[_DRIVER] = self._driver

    def on_train_result(self, *, algorithm: Algorithm, result: dict[str, Any], **_: object) -> None:
        result["nanguard"] = vars(algorithm)[_DRIVER].report()

    def on_evaluate_end(self, *, algorithm: Algorithm, **_: object) -> None:
        vars(algorithm)[_DRIVER].read_letters()

    def _figures(self) -> dict[str, Any]:
        if self._watches:
            self._post_learner_figures()
        return {**self._env_counts(), **_combined(self._mailbox.read("learners"))}

    def _env_counts(self) -> dict[str, Any]:
        self._post_env_counts()
        return total(self._mailbox.read("envs"))

    def _is_due(self, errand: str) -> bool:
        now = time.monotonic()
        if now < self._due.get(errand, 0):
            return False
        self._due[errand] = now + _PERIOD
        return True


def _files_of(path: str) -> dict[str, Any]:
    """An incident and its private text, for a driver on another machine."""
    files: dict[str, Any] = {"data": Path(path).read_bytes()}
    with contextlib.suppress(OSError):  # the guard has warned that it could not keep the text
        text = private_file(path)
        files["private"] = text.stem, text.read_bytes()
    return files


def _combined(figures: list[dict[str, Any]]) -> dict[str, Any]:
    """The largest of each figure. Parallel learners make the same updates, so no sum is due."""
    names = dict.fromkeys(name for one in figures for name in one)
    largest = {name: max(one[name] for one in figures if name in one) for name in names}
    causes = dict.fromkeys(cause for one in figures for cause in one.get("causes", ()))
    return largest | {"causes": list(causes)}
