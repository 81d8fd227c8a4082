"""How each kind of Gymnasium VectorEnv restarts a sub-env. Many ignore `reset_mask`."""

import functools
import sys
from typing import Any

import gymnasium as gym
import numpy as np

from ..batch.restarts import Restarts
from ..batch.result import Mode
from ..known_wrappers import is_stateless
from ..libraries.gymnasium import divert_next_step, mark_as_done, mark_as_ended, reset_jax_rows
from ..patches import replaced
from ..stack import innermost, is_a, is_pool, layers

_JAX_BATCH = "gymnasium.envs.functional_jax_env", "FunctionalJaxVectorEnv"
_CART_POLES = "gymnasium.envs.classic_control.cartpole", "CartPoleVectorEnv"


def declared_mode(env: Any) -> Mode | None:
    """When it resets a sub-env that has ended, if it says so."""
    if getattr(innermost(env), "auto_reset", None) is False:
        return "Disabled"
    if is_a(innermost(env), *_JAX_BATCH) or is_a(innermost(env), *_CART_POLES):
        return "NextStep"  # which not all of them say
    # The attribute comes first: Gymnasium's vector envs share one metadata dict per env class.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    return getattr(mode, "value", mode)


def is_mani_skill(env: object) -> bool:
    """Whether it is ManiSkill's VectorEnv."""
    return is_a(innermost(env), "mani_skill.vector.wrappers.gymnasium", "ManiSkillVectorEnv")


def known_restarts(env: Any) -> Restarts:
    """The ways that are known to work on it."""
    *wrappers, base = layers(env)
    if not all(map(is_stateless, wrappers)):
        return Restarts()
    if is_mani_skill(env):
        by_index = functools.partial(_reset_by_index, env)
        return Restarts(by_index, end_together=functools.partial(_has_no_partial_resets, base))
    by_mask = functools.partial(_reset_by_mask, env)
    if is_pool(base):
        return Restarts(by_mask)
    if is_a(base, *_JAX_BATCH):
        return Restarts(functools.partial(_reset_in_jax, env))
    if is_a(base, *_CART_POLES):
        return Restarts(at_next_step=functools.partial(mark_as_done, base))
    if not hasattr(gym.vector, "AutoresetMode"):  # Gymnasium 1.0 has no reset_mask
        return Restarts()
    if type(base).reset is gym.vector.SyncVectorEnv.reset:
        return Restarts(by_mask, functools.partial(mark_as_ended, base))
    if type(base).reset is gym.vector.AsyncVectorEnv.reset:
        return Restarts(by_mask, functools.partial(divert_next_step, base))
    return Restarts()


def _reset_by_mask(env: Any, rows: list[int]) -> object:
    return env.reset(options={"reset_mask": np.isin(np.arange(env.num_envs), rows)})


def _reset_in_jax(env: Any, rows: list[int]) -> object:
    """Through the wrappers, which may convert the observations."""
    base = innermost(env)
    with replaced(base, "reset", lambda **_: (reset_jax_rows(base, rows), {})):
        return env.reset()


def _reset_by_index(env: Any, rows: list[int]) -> object:
    indices = sys.modules["torch"].tensor(rows, device=innermost(env).device)  # as tasks expect
    return env.reset(options={"env_idx": indices})


def _has_no_partial_resets(mani_skill: Any, has_ended: bool) -> bool:
    """One that reconfigures refuses them. Without terminations, scripts count on one ending."""
    reconfigures = getattr(mani_skill.unwrapped, "reconfiguration_freq", 0)
    return bool(reconfigures or getattr(mani_skill, "ignore_terminations", False))
