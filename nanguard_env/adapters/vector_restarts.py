"""How each kind of Gymnasium VectorEnv restarts a sub-env. Many ignore `reset_mask`."""

import functools
import sys
from typing import Any

import gymnasium as gym
import numpy as np

from ..batch.restarts import Mode, Restarts
from ..stack import innermost, is_a, is_pool, layers

# These keep nothing about a row, so they can be reset with the batch.
_MODULES = ("vectorize_", "array_conversion", "numpy_to_torch", "jax_to_")
_STATELESS = tuple(f"gymnasium.wrappers.vector.{name}" for name in _MODULES)


def declared_mode(env: Any) -> Mode | None:
    """When it resets a sub-env that has ended, if it says so."""
    if getattr(innermost(env), "auto_reset", None) is False:
        return "Disabled"
    # The attribute comes first: Gymnasium's vector envs share one metadata dict per env class.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    return getattr(mode, "value", mode)


def is_mani_skill(env: object) -> bool:
    """Whether it is ManiSkill's VectorEnv."""
    return is_a(innermost(env), "mani_skill.vector.wrappers.gymnasium", "ManiSkillVectorEnv")


def known_restarts(env: Any, mode: Mode) -> Restarts:
    """The ways that are known to work on it."""
    *wrappers, base = layers(env)
    if not all(type(one).__module__.startswith(_STATELESS) for one in wrappers):
        return Restarts(mode)
    if is_mani_skill(env):
        return Restarts(mode, functools.partial(_reset_by_index, env))
    by_mask = functools.partial(_reset_by_mask, env)
    if is_pool(base):
        return Restarts(mode, by_mask)
    if not hasattr(gym.vector, "AutoresetMode"):  # Gymnasium 1.0 has no reset_mask
        return Restarts(mode)
    if type(base).reset is gym.vector.SyncVectorEnv.reset:
        return Restarts(mode, by_mask, functools.partial(_mark_as_ended, base))
    if type(base).reset is gym.vector.AsyncVectorEnv.reset:
        return Restarts(mode, by_mask, functools.partial(_divert_next_step, base))
    return Restarts(mode)


def _reset_by_mask(env: Any, rows: list[int]) -> object:
    return env.reset(options={"reset_mask": np.isin(np.arange(env.num_envs), rows)})


def _reset_by_index(env: Any, rows: list[int]) -> object:
    indices = sys.modules["torch"].tensor(rows, device=innermost(env).device)  # as tasks expect
    return env.reset(options={"env_idx": indices})


def _mark_as_ended(batch: Any, rows: list[int]) -> None:
    batch._autoreset_envs[rows] = True  # noqa: SLF001


def _divert_next_step(batch: Any, rows: list[int]) -> None:
    for row in rows:
        batch.parent_pipes[row] = _ResetForStep(batch.parent_pipes, row)


class _ResetForStep:
    """Stands in for a worker's pipe until its next step, which it turns into a reset.

    A worker keeps to itself whether its episode has ended, and a broken env must not be stepped.
    """

    def __init__(self, pipes: list[Any], row: int) -> None:
        self._pipes, self._row, self._pipe, self._is_diverted = pipes, row, pipes[row], False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pipe, name)

    def send(self, message: tuple[str, object]) -> None:
        self._is_diverted = message[0] == "step"
        if message[0] == "reset":
            self._pipes[self._row] = self._pipe
        self._pipe.send(("reset", {}) if self._is_diverted else message)

    def recv(self) -> tuple[object, bool]:
        answer, has_worked = self._pipe.recv()
        if self._is_diverted and has_worked:
            self._pipes[self._row], answer = self._pipe, (answer[0], 0, False, False, answer[1])
        return answer, has_worked
