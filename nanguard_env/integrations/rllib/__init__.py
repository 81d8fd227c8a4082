"""`guard_config`: the guard on every RLlib env runner, and on the learner."""

import functools
import inspect
import re
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.learner.torch.torch_learner import TorchLearner

from ...errors import NanGuardError
from ...options import Options, finite, positive
from .config import cap_log_std, choices, is_atari, map_choices, names_own_action_space

__all__ = ["guard_config"]


def guard_config(
    config: AlgorithmConfig,
    *,
    max_skips: int = 10,
    max_log_std: float | None = None,
    **options: Any,
) -> AlgorithmConfig:
    """A copy of an AlgorithmConfig with its env and learner guarded. Call it last.

    `options` are those of `guard`. The counts appear in each result, under "nanguard".

    >>> from ray.rllib.algorithms.ppo import PPOConfig
    >>> config = guard_config(PPOConfig().environment("Pendulum-v1"), max_log_std=2)
    """
    checked = Options.from_keywords(options).for_one_env()
    _review(config)
    if names_own_action_space(config):
        checked.normalize_actions = False
    directory = checked.record_dir
    settings = {
        "token": secrets.token_hex(8),
        "name": getattr(config.algo_class, "__name__", "RLlib"),
        "options": checked.pick(),
        "driver_dir": None if directory is None else str(Path(directory).expanduser().absolute()),
        "max_skips": positive("max_skips", max_skips),
        "max_log_std": None if max_log_std is None else finite("max_log_std", max_log_std),
    }
    return _guard(config, _portable_run(settings), max_log_std)


def _review(config: AlgorithmConfig) -> None:
    if config.env is None:
        raise ValueError("guard_config needs an env: call config.environment(...) first.")
    if any(getattr(env, "guarded_by_nanguard", False) for env in choices(config.env)):
        raise ValueError("This config is guarded already. Call guard_config once.")
    if config.framework_str != "torch":
        raise ValueError(f"guard_config needs framework 'torch', not {config.framework_str!r}.")
    source = inspect.getsource(TorchLearner.apply_gradients)
    steps_regardless = re.search(r"elif\s+self\.config\.torch_skip_nan_gradients\s+or", source)
    if config.torch_skip_nan_gradients and steps_regardless:
        raise NanGuardError(
            "torch_skip_nan_gradients=True does the opposite of its name in this version of Ray: "
            "the optimizer steps on NaN gradients. Leave it False; the guard skips such updates."
        )


def _guard(
    config: AlgorithmConfig, run: Callable[[], Any], max_log_std: float | None
) -> AlgorithmConfig:
    new_stack = config.enable_rl_module_and_learner
    guarded = config.copy(copy_frozen=False)
    guard_env = functools.partial(map_choices, change=lambda env: _env_class(env, run))
    if config.env is not None:
        if not new_stack:
            guarded.environment(is_atari=is_atari(config))
        guarded.environment(guard_env(config.env))
    guarded.callbacks(_with_our_callback(config.callbacks_class, run, new_stack))
    if new_stack:
        # The method that sets it has moved between Ray's releases.
        guarded._learner_class = _learner_class(config.learner_class, run)  # noqa: SLF001
        if max_log_std is not None:
            cap_log_std(guarded, positive("On RLlib's new API stack, max_log_std", max_log_std))
    overrides = guarded.evaluation_config
    if isinstance(overrides, AlgorithmConfig):
        guarded.evaluation_config = _guard(overrides, run, max_log_std)
    elif overrides:
        if overrides.get("env") is not None:
            overrides["env"] = guard_env(overrides["env"])
        for key in overrides.keys() & {"callbacks", "callbacks_class"}:
            overrides[key] = _with_our_callback(overrides[key], run, new_stack)
    return guarded


def _with_our_callback(own: Any, run: Callable[[], Any], new_stack: bool) -> Any:
    listed = list(own) if isinstance(own, list | tuple) else [own or RLlibCallback]
    if new_stack:
        return [_callback(RLlibCallback, run, new_stack), *listed]
    base = own if isinstance(own, type) else make_multi_callbacks(listed)  # it takes only one
    return _callback(base, run, new_stack)


# A checkpoint pickles the config. What follows is nested, so that it is pickled by value, and
# names nothing of this package but through `run`, so that the checkpoint loads without it.
# Old checkpoints call the methods of `Run`, which must therefore stay.


def _portable_run(settings: dict[str, Any]) -> Callable[[], Any]:
    def run() -> Any:
        import importlib
        import warnings

        try:
            module = importlib.import_module("nanguard_env.integrations._rllib_run")
        except ModuleNotFoundError:
            message = "nanguard_env is not installed here, so nothing is guarded."
            warnings.warn(message, stacklevel=1)
            return None
        return module.Run.of(settings)

    return run


def _env_class(env: Any, run: Callable[[], Any]) -> type:
    # An id that only the driver has registered is unknown to the runners, but its spec travels.
    spec = gym.registry.get(env) if isinstance(env, str) else None

    def make(context: dict[str, Any]) -> Any:
        from ray.rllib.utils.from_config import from_config
        from ray.tune.registry import ENV_CREATOR, _global_registry

        if callable(env):
            return env(context)
        if _global_registry.contains(ENV_CREATOR, env):
            return _global_registry.get(ENV_CREATOR, env)(context)
        if spec is None and "." in env and ":" not in env:
            return from_config(env, context)
        return (gym.make_vec if "num_envs" in context else gym.make)(spec or env, **context)

    class GuardedEnv:
        guarded_by_nanguard = True

        def __new__(cls, context: dict[str, Any]) -> Any:
            made, active = make(context), run()
            return active.guard_env(made, env, context) if active else made

    GuardedEnv.__name__ = env if isinstance(env, str) else getattr(env, "__name__", "env")
    GuardedEnv.__name__ = re.sub(r"\W", "_", GuardedEnv.__name__)  # Tune names folders after it
    return GuardedEnv


def _callback(base: Any, run: Callable[[], Any], new_stack: bool) -> type:
    def forwarding(name: str) -> Any:
        def hook(self: object, **arguments: object) -> None:
            if active := run():
                getattr(active, name)(**arguments)
            getattr(base, name)(self, **arguments)

        return hook

    names = ["on_algorithm_init", "on_sample_end", "on_train_result"]
    names += ["on_episode_end", "on_evaluate_end"]
    old_names = ["on_sub_environment_created", "on_create_policy", "on_learn_on_batch"]
    names += ["on_environment_created"] if new_stack else old_names
    return type("NanGuardCallback", (base,), {name: forwarding(name) for name in names})


def _learner_class(base: Any, run: Callable[[], Any]) -> type:
    class GuardedLearner(base):
        _nanguard: Any = None
        _nanguard_skips = False

        def build(self) -> None:
            super().build()
            active = run()
            self._nanguard = active and active.watch_learner(self)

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
