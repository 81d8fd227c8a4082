"""`guard` and `stats`: options in, the right stack out."""

import os
import sys
from typing import Any, NoReturn

import gymnasium as gym

from .adapters.sub_envs import sub_env_method
from .faults.options import Options
from .faults.tally import total
from .incidents.recipe import Recipe, layers
from .spaces.actions import action_map
from .spaces.bounds import MAX_MAGNITUDE, is_unbounded
from .spaces.fields import boxes
from .wrappers.base import true_action_space
from .wrappers.check_finite import CHECK_OPTIONS, CheckFinite
from .wrappers.clamp_action import ClampAction
from .wrappers.clamp_observation import ClampObservation
from .wrappers.normalize_action import NormalizeAction
from .wrappers.record_incidents import RECORD_OPTIONS, RecordIncidents


def guard(
    env: Any,
    *,
    on_fault: str = "recover",
    record_dir: str | os.PathLike[str] | None = "nanguard_incidents",
    action_bounds: Any = "auto",
    observation_bounds: Any = "auto",
    normalize_actions: bool = True,
    max_magnitude: Any = MAX_MAGNITUDE,
    fill: Any = None,
    fault_reward: float | str = "auto",
    fault_budget: float | None = 0.5,
    recover_from: Any = (),
    check_masks: bool = True,
    max_incidents: int = 5,
    max_disk_mb: float = 256,
    max_history_mb: float = 16,
    **unknown: NoReturn,
) -> Any:
    """Guard an env, an id, a vector env or a multi-agent env. docs/options.md has the options.

    >>> env = guard("Pendulum-v1")
    >>> env.action_space
    Box(-1.0, 1.0, (1,), float32)
    """
    given = {name: value for name, value in locals().items() if name not in ("env", "unknown")}
    options = Options.from_keywords({**given, **unknown})
    name = env if isinstance(env, str) else None
    if isinstance(env, str | gym.envs.registration.EnvSpec):
        env = gym.make(env)
    if (existing := find_guard(env)) is not None:
        referee = existing._referee  # one rebuilt from a spec knows only its check's options
        same_check = referee.options.pick(*CHECK_OPTIONS) == options.pick(*CHECK_OPTIONS)
        if not same_check or referee.composed_with not in (None, options):
            raise ValueError("This env is guarded already, with other options. Guard it once.")
        return env
    guarded = compose(env, options)
    find_guard(guarded)._referee.composed_with = options
    if name:
        recipe_of(guarded).named_as(name)
    return guarded


def stats(env: Any) -> dict[str, Any]:
    """The counts of a guarded env; for a vector env of guarded sub-envs, their sum.

    >>> stats(guard("CartPole-v1"))["faults"]
    0
    """
    guarded = find_guard(env)
    if guarded is not None:
        return guarded._nanguard_stats()
    if is_batch(env) and (ask := sub_env_method(env, "_nanguard_stats")):
        return total(ask())
    advice = "wrap it in nanguard_env.guard first" if is_env(env) else "pass the guarded env"
    raise ValueError(f"{type(env).__name__} has no guard: {advice}.")


def compose(env: Any, options: Options) -> Any:
    if isinstance(env, gym.vector.VectorEnv):
        from .adapters.vector import GuardVectorEnv

        return GuardVectorEnv(env, options)
    if is_a(env, "stable_baselines3.common.vec_env", "VecEnv"):
        from .adapters.sb3 import GuardVecEnv

        return GuardVecEnv(env, options)
    if is_a(env, "pettingzoo", "ParallelEnv"):
        from .adapters.pettingzoo import GuardParallelEnv

        return GuardParallelEnv(env, options)
    if is_a(env, "pettingzoo", "AECEnv"):
        from .adapters.pettingzoo import GuardAECEnv

        return GuardAECEnv(env, options)
    if is_a(getattr(env, "unwrapped", None), "ray.rllib.env.multi_agent_env", "MultiAgentEnv"):
        from .adapters.rllib import GuardMultiAgentEnv

        return GuardMultiAgentEnv(env, options)
    if isinstance(env, gym.Env):
        return _stack(env, options)
    what = "a class or function, so call it first" if callable(env) else f"a {type(env).__name__}"
    raise TypeError(
        "guard takes an id, a Gymnasium Env or VectorEnv, an SB3 VecEnv, a PettingZoo env or an "
        f"RLlib MultiAgentEnv. This is {what}."
    )


def find_guard(env: Any) -> Any:
    """The layer of an env that holds the guard's state, or None."""
    return next((layer for layer in layers(env) if hasattr(type(layer), "_nanguard_stats")), None)


def recipe_of(guarded: Any) -> Recipe:
    """What the guard's incidents say about its env; or a spare, if it records none."""
    recorder = find_guard(guarded)._referee.recorder
    return Recipe(guarded) if recorder is None else recorder.recipe


def env_types() -> tuple[type, ...]:
    zoo: Any = sys.modules.get("pettingzoo")
    return (gym.Env, zoo.AECEnv, zoo.ParallelEnv) if hasattr(zoo, "ParallelEnv") else (gym.Env,)


def is_env(thing: Any) -> bool:
    return isinstance(thing, env_types()) or is_batch(thing)


def is_batch(env: Any) -> bool:
    return isinstance(env, gym.vector.VectorEnv) or is_a(
        env, "stable_baselines3.common.vec_env", "VecEnv"
    )


def is_a(env: Any, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    return isinstance(env, getattr(sys.modules.get(module), name, ()))


def _stack(env: gym.Env, options: Options) -> gym.Env:
    actions = true_action_space(env)
    options.require_known_fields([env.observation_space], [actions])
    action_boxes = [box for _, _, box in boxes(actions, "action")]
    normalizes = options.normalize_actions and bool(action_boxes)
    if any(map(is_unbounded, action_boxes)) or (not normalizes and action_map(actions, False)):
        env = ClampAction(env, **options.pick("action_bounds"))
    if normalizes:
        env = NormalizeAction(env)
    env = CheckFinite(env, **options.pick(*CHECK_OPTIONS))
    if options.record_dir is not None:
        env = RecordIncidents(env, **options.pick(*RECORD_OPTIONS))
    clamped = ClampObservation(env, **options.pick("observation_bounds", "max_magnitude"))
    return env if clamped.observation_space is env.observation_space else clamped
