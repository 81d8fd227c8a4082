"""What `guard_config` does, with nothing put into the config, since checkpoints hold that."""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from .. import ledger
from ..flags import OF_THE_LEARNER
from ..integrations._rllib_run import Run
from ..integrations.rllib.config import cap_log_std
from ..options import Options
from ..stack import innermost, layers
from . import optimizers, reasons
from .hooks import settings
from .keeper import keeper_of
from .stand_ins import families

Original = Callable[..., Any]
_set_up: weakref.WeakSet[Any] = weakref.WeakSet()  # the algorithms that have our driver


def set_up(original: Original, algorithm: Any, config: Any) -> None:
    """The driver hears from the runners and learners, and raises when one of their guards does."""
    cap = settings["learner"]["max_log_std"]
    is_ours = not _is_guarded(algorithm.config)
    if is_ours and cap is not None and algorithm.config.enable_rl_module_and_learner:
        config = algorithm.config = algorithm.config.copy(copy_frozen=False)
        cap_log_std(config, cap)
        config.freeze()
    original(algorithm, config)
    if is_ours:
        _run().on_algorithm_init(algorithm=algorithm)
        _set_up.add(algorithm)


def log_result(original: Original, algorithm: Any, result: dict[str, Any]) -> None:
    """The result gets the counts."""
    if algorithm in _set_up:
        _run().on_train_result(algorithm=algorithm, result=result)
    original(algorithm, result)


def make_env(original: Original, runner: Any) -> None:
    """For a runner of the new API stack."""
    original(runner)
    _adopt(runner, getattr(getattr(runner.env, "unwrapped", None), "envs", ()))


def build_old_worker(original: Original, worker: Any, *args: object, **keywords: object) -> None:
    """For one of the old API stack, which also has the policies."""
    original(worker, *args, **keywords)
    _adopt(worker, worker.foreach_env(lambda env: env))
    if not _is_guarded(worker.config) and worker.config.framework_str == "torch":
        with reasons.or_unguarded("RLlib's policies"):
            worker.foreach_policy(lambda policy, _: _run().on_create_policy(policy=policy))


def build_learner(original: Original, learner: Any) -> None:
    """RLlib turns a NaN gradient into 0 before the optimizer's step, which is too late to look."""
    original(learner)
    if not _is_guarded(learner.config):
        with reasons.or_unguarded(type(learner).__name__):
            _watch(learner)


def register_optimizer(original: Original, learner: Any, **keywords: Any) -> None:
    """The learner's guard sees its gradients."""
    optimizers.leave(keywords["optimizer"])
    original(learner, **keywords)


def _watch(learner: Any) -> None:
    watch, is_skipped = _run().watch_learner(learner), False
    losses, postprocess = learner.compute_losses, learner.postprocess_gradients
    apply = learner.apply_gradients

    def compute_losses(*, fwd_out: dict, batch: dict, **more: object) -> Any:
        watch.saw_forward_pass(fwd_out, batch)
        return losses(fwd_out=fwd_out, batch=batch, **more)

    def postprocess_gradients(gradients_dict: dict) -> Any:
        nonlocal is_skipped
        is_skipped = not watch.admits(gradients_dict)
        return {} if is_skipped else postprocess(gradients_dict)

    def apply_gradients(gradients_dict: dict) -> None:
        if not is_skipped:
            apply(gradients_dict)

    for method in (compute_losses, postprocess_gradients, apply_gradients):
        setattr(learner, method.__name__, method)


def _adopt(runner: Any, envs: Any) -> None:
    if _is_guarded(runner.config):
        return
    run = _run()
    run.on_environment_created(env_runner=runner)
    bases = list(map(innermost, envs))
    games = [vars(base).get(name) for base in bases for name in ("env", "par_env")]  # PettingZoo's
    for env in (one for top in bases + games for one in layers(top) if type(one) in families):
        keeper = keeper_of(env)
        keeper.on_guard = run.adopt
        if keeper.guard is not None:  # RLlib has tried the env out
            run.adopt(keeper.guard)


def _is_guarded(config: Any) -> bool:
    return getattr(config.env, "guarded_by_nanguard", False)


def _run() -> Run:
    return Run.of(_settings())


@functools.cache
def _settings() -> dict[str, Any]:
    learner = settings["learner"]
    return {
        "token": os.path.basename(str(ledger.folder)),
        "name": "RLlib",
        "options": Options(**settings["options"]).pick(),
        "driver_dir": learner["record_dir"],
        **{name: learner[name] for name in OF_THE_LEARNER},
    }
