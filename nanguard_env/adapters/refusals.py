"""Kinds of env that cannot be guarded, each with the reason and the way out."""

import contextlib
import inspect
from typing import Any

import gymnasium as gym

from ..stack import innermost, is_a, is_batch, is_pool, is_rsl

OLD_RSL = "This env has the interface of rsl_rl 1 or 2. The guard takes that of rsl_rl 3 or later."
_TEAMS = (
    "This env holds a batch with several agents in each row, as Isaac Lab's DirectMARLEnv does. "
    "Guard isaaclab.envs.multi_agent_to_single_agent(env) instead, or only the learner."
)
_AGENTS = (
    "This Gymnasium Env has its spaces by agent. Guard a PettingZoo or RLlib env around it instead."
)


def refusal(env: Any) -> str | None:
    """Why this env cannot be guarded, if it is one of those kinds."""
    if is_pool(base := innermost(env)) and base.is_async:
        return (
            "This pool returns only some of its rows at each step, and the guard must see them "
            "all. Make it with batch_size equal to num_envs."
        )
    if is_a(env, "torchrl.envs", "EnvBase"):
        return (
            "This env is written for TorchRL, whose collector does its resets. Guard the "
            "Gymnasium or PettingZoo env beneath TorchRL's wrapper instead."
        )
    if is_rsl(env) and hasattr(env, "get_privileged_observations"):
        return OLD_RSL
    if is_batch(env) or isinstance(env, type):
        return None
    if is_pool(base) and (env is base or len(base.all_env_ids) > 1):  # a wrapper may make one env
        return (
            "This pool holds a batch but is no Gymnasium VectorEnv, as in EnvPool 0.8. Install "
            "EnvPool 1.2 or later, or guard a VectorEnv or an SB3 VecEnv around it."
        )
    if isinstance(env, gym.Env) and _has_spaces_by_agent(env):
        return _TEAMS if getattr(base, "num_envs", None) else _AGENTS
    if not isinstance(env, gym.Env) and _is_pure(env):
        return (
            "This env's step is a pure function of a state, as in JAX, and a guard cannot record "
            "or raise inside a jitted step. Guard a Gymnasium VectorEnv that holds the state "
            "instead, such as gymnax's GymnaxToVectorGymWrapper."
        )
    if isinstance(env, gym.Env) and _holds_a_batch(env.unwrapped):
        return (
            "This Gymnasium Env holds a batch of sub-envs, and does not say how "
            "its rows end. Guard a Gymnasium VectorEnv around it instead, with one reward for each "
            "row, such as ManiSkill's ManiSkillVectorEnv."
        )
    return None


def _is_pure(env: Any) -> bool:
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        step = getattr(env, "step", None) or env.transition  # the second is Gymnasium's FuncEnv
        return "state" in list(inspect.signature(step).parameters)[:2]
    return False


def _has_spaces_by_agent(env: object) -> bool:
    is_pettingzoo = any(is_a(env, "pettingzoo", name) for name in ("ParallelEnv", "AECEnv"))
    return callable(getattr(env, "observation_space", None)) and not is_pettingzoo


def _holds_a_batch(base: object) -> bool:
    size = getattr(base, "num_envs", None)
    signs = ("single_action_space", "batch_dim", "is_vector_env")
    return (
        isinstance(size, int)
        and size > 1
        and any(getattr(base, v, 0) not in (0, None) for v in signs)
    )
