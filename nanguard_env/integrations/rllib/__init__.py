"""`guard_config`: the guard on every RLlib env runner, and on the learner."""

import secrets
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from ...errors import NanGuardError
from ...libraries.ray import set_learner_class, steps_on_nan_if_told_to_skip
from ...options import Options, finite, positive
from . import portable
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
    _refuse_unfit(config)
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
    return _guard(config, portable.run_finder(settings), max_log_std)


def _refuse_unfit(config: AlgorithmConfig) -> None:
    if config.env is None:
        raise ValueError("guard_config needs an env: call config.environment(...) first.")
    if any(getattr(env, "guarded_by_nanguard", False) for env in choices(config.env)):
        raise ValueError("This config is guarded already. Call guard_config once.")
    if config.framework_str != "torch":
        raise ValueError(f"guard_config needs framework 'torch', not {config.framework_str!r}.")
    if config.torch_skip_nan_gradients and steps_on_nan_if_told_to_skip():
        raise NanGuardError(
            "torch_skip_nan_gradients=True does the opposite of its name in this version of Ray: "
            "the optimizer steps on NaN gradients. Leave it False; the guard skips such updates."
        )


def _guard(
    config: AlgorithmConfig, find_run: portable.FindRun, max_log_std: float | None
) -> AlgorithmConfig:
    new_stack = config.enable_rl_module_and_learner
    guarded = config.copy(copy_frozen=False)

    def guard_envs(setting: Any) -> Any:
        return map_choices(setting, lambda env: portable.env_class(env, find_run))

    if config.env is not None:
        if not new_stack:
            guarded.environment(is_atari=is_atari(config))
        guarded.environment(guard_envs(config.env))
    guarded.callbacks(portable.callbacks(config.callbacks_class, find_run, new_stack))
    if new_stack:
        set_learner_class(guarded, portable.learner_class(config.learner_class, find_run))
        if max_log_std is not None:
            cap_log_std(guarded, positive("On RLlib's new API stack, max_log_std", max_log_std))
    overrides = guarded.evaluation_config
    if isinstance(overrides, AlgorithmConfig):
        guarded.evaluation_config = _guard(overrides, find_run, max_log_std)
    elif overrides:
        if overrides.get("env") is not None:
            overrides["env"] = guard_envs(overrides["env"])
        for key in overrides.keys() & {"callbacks", "callbacks_class"}:
            overrides[key] = portable.callbacks(overrides[key], find_run, new_stack)
    return guarded
