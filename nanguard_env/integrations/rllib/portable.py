"""The classes that a guarded config holds, and that its checkpoints pickle.

They are nested, so that they are pickled by value, and they reach this package only through
`find_run`. So a checkpoint loads without the package.
"""

import re
from collections.abc import Callable
from typing import Any

from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.callbacks.callbacks import RLlibCallback

from ...libraries.ray import env_maker

FindRun = Callable[[], Any]
"""Gives this process's `Run`, or None where the package is not installed."""


def run_finder(settings: dict[str, Any]) -> FindRun:
    """`settings` are those of `Run`."""

    def find_run() -> Any:
        import importlib
        import warnings

        try:
            module = importlib.import_module("nanguard_env.integrations._rllib_run")
        except ModuleNotFoundError:
            message = "nanguard_env is not installed here, so nothing is guarded."
            warnings.warn(message, stacklevel=1)
            return None
        return module.Run.of(settings)

    return find_run


def env_class(env: Any, find_run: FindRun) -> type:
    """Takes the place of a config's env."""
    make = env_maker(env)

    class GuardedEnv:
        guarded_by_nanguard = True

        def __new__(cls, context: dict[str, Any]) -> Any:
            made, run = make(context), find_run()
            return run.guard_env(made, env, context) if run else made

    name = env if isinstance(env, str) else getattr(env, "__name__", "env")
    GuardedEnv.__name__ = re.sub(r"\W", "_", name)  # Tune names folders after it
    return GuardedEnv


def callbacks(own: Any, find_run: FindRun, new_stack: bool) -> Any:
    """Ours, and then the user's own."""
    listed = list(own) if isinstance(own, list | tuple) else [own or RLlibCallback]
    if new_stack:
        return [_callback(RLlibCallback, find_run, new_stack), *listed]
    base = own if isinstance(own, type) else make_multi_callbacks(listed)  # it takes only one
    return _callback(base, find_run, new_stack)


def _callback(base: Any, find_run: FindRun, new_stack: bool) -> type:
    def forwarding(name: str) -> Any:
        def hook(self: object, **arguments: object) -> None:
            if run := find_run():
                getattr(run, name)(**arguments)
            getattr(base, name)(self, **arguments)

        return hook

    names = ["on_algorithm_init", "on_sample_end", "on_train_result"]
    names += ["on_episode_end", "on_evaluate_end"]
    old_names = ["on_sub_environment_created", "on_create_policy", "on_learn_on_batch"]
    names += ["on_environment_created"] if new_stack else old_names
    return type("NanGuardCallback", (base,), {name: forwarding(name) for name in names})


def learner_class(base: Any, find_run: FindRun) -> type:
    """Takes the place of a config's Learner."""

    class GuardedLearner(base):
        _nanguard: Any = None
        _nanguard_skips = False

        def build(self) -> None:
            super().build()
            if run := find_run():
                self._nanguard = run.watch_learner(self)

        def compute_losses(self, *, fwd_out: dict, batch: dict) -> Any:
            if self._nanguard:
                self._nanguard.saw_forward_pass(fwd_out, batch)
            return super().compute_losses(fwd_out=fwd_out, batch=batch)

        def postprocess_gradients(self, gradients_dict: dict) -> Any:
            # Before clipping, which spreads one NaN, and before RLlib turns NaN into 0.
            self._nanguard_skips = self._nanguard and not self._nanguard.admits(gradients_dict)
            return {} if self._nanguard_skips else super().postprocess_gradients(gradients_dict)

        def apply_gradients(self, gradients_dict: dict) -> None:
            if not self._nanguard_skips:  # older Rays pass no gradients here for a healthy update
                super().apply_gradients(gradients_dict)

    return GuardedLearner
