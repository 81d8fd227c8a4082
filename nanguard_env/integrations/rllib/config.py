"""Reads and changes a config's settings in each form that they take, searches included."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from gymnasium import Space
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.policy.policy import PolicySpec
from ray.tune.search.sample import Categorical, Domain

from ...libraries.ray import own_model_config, own_module_spec
from ...spaces import unit_action_space


def choices(setting: Any) -> list[Any]:
    """The values of a search space, or the one value."""
    if _is_grid(setting):
        return list(setting["grid_search"])
    if isinstance(setting, Domain) and not isinstance(setting, Categorical):
        raise ValueError(
            "guard_config cannot see which envs or model configs this search space gives. "
            "List them with tune.grid_search or tune.choice."
        )
    return list(setting.categories) if isinstance(setting, Categorical) else [setting]


def map_choices(setting: Any, change: Callable[[Any], Any]) -> Any:
    """Apply `change` to each value of a search space, or to the one value."""
    changed = [change(one) for one in choices(setting)]
    if isinstance(setting, Categorical):
        setting = copy.copy(setting)
        setting.categories = changed
        return setting
    return {"grid_search": changed} if _is_grid(setting) else changed[0]


def is_atari(config: AlgorithmConfig) -> bool:
    """RLlib tells that from an env's id, and its old API stack then clips the rewards."""
    each = {config.copy(copy_frozen=False).environment(env).is_atari for env in choices(config.env)}
    if len(each) > 1:
        raise ValueError(
            "RLlib clips the rewards of Atari envs only, and this search has both kinds. "
            "Guard a config for each kind."
        )
    return each.pop()


def names_own_action_space(config: AlgorithmConfig) -> bool:
    """Whether it gives a policy other bounds than [-1, 1]. RLlib then rescales to those itself."""
    named = [config.action_space, *(spec.action_space for spec in _module_specs(config))]
    for spec in config.policies.values() if isinstance(config.policies, Mapping) else ():
        named.append((spec if isinstance(spec, PolicySpec) else PolicySpec(*spec)).action_space)
    return any(isinstance(one, Space) and unit_action_space(one) != one for one in named)


def cap_log_std(config: AlgorithmConfig, cap: float) -> None:
    """Set it in each model config, since that of a module's spec overrides the algorithm's."""
    own = own_model_config(config)
    config.rl_module(model_config=map_choices(own, lambda one: _with_cap(one, cap)))
    for spec in _module_specs(config):
        if spec.model_config is not None:
            spec.model_config = _with_cap(spec.model_config, cap)


def _is_grid(setting: object) -> bool:
    return isinstance(setting, Mapping) and "grid_search" in setting


def _with_cap(model_config: Any, cap: float) -> dict[str, Any]:
    if dataclasses.is_dataclass(model_config):
        model_config = dataclasses.asdict(model_config)  # type: ignore[arg-type]
    return {**model_config, "log_std_clip_param": cap}


def _module_specs(config: AlgorithmConfig) -> list[Any]:
    spec = own_module_spec(config)
    inner = getattr(spec, "rl_module_specs", spec)
    specs = inner.values() if isinstance(inner, Mapping) else [inner]
    return [one for one in specs if hasattr(one, "model_config")]
