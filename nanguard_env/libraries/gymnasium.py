"""The insides of Gymnasium that we rely on."""

import sys
from typing import Any

import gymnasium as gym
import numpy as np

GENERATOR = "_np_random"  # where an env or a space keeps `np_random`, once that has been read
# Gymnasium's own attributes of an env or a wrapper, as a pattern.
BOOKKEEPING = "(_cached_)?spec|_?metadata|render_mode|_np_random(_seed)?|_saved_kwargs|_ezpickle_.*"
RENDERER = "gymnasium.envs.mujoco.mujoco_rendering"


def saved_arguments(layer: object) -> Any:
    """The keywords that a RecordConstructorArgs or an EzPickle keeps, or else None."""
    return vars(layer).get("_saved_kwargs", vars(layer).get("_ezpickle_kwargs"))


def saved_positions(env: object) -> tuple[Any, ...]:
    """The arguments that an EzPickle was given by position."""
    return getattr(env, "_ezpickle_args", ())


def step_limit(time_limit: object) -> int:
    """That of a TimeLimit. The old `gym` keeps it in no other place."""
    return vars(time_limit)["_max_episode_steps"]


def add_info(infos: dict[str, Any], info: dict[str, Any], row: int, size: int) -> None:
    """Put one sub-env's info into those of a batch, as a VectorEnv does."""
    batch: gym.vector.VectorEnv = gym.vector.VectorEnv()
    batch.num_envs = size
    batch._add_info(infos, info, row)


def is_waiting(batch: object) -> bool:
    """Whether it is an AsyncVectorEnv that has yet to read its workers' answers."""
    return isinstance(batch, gym.vector.AsyncVectorEnv) and batch._state.value != "default"


def mark_as_ended(batch: Any, rows: list[int]) -> None:
    """Have a SyncVectorEnv reset these rows at its next step."""
    batch._autoreset_envs[rows] = True


def mark_as_done(batch: Any, rows: list[int]) -> None:
    """Have a CartPoleVectorEnv reset these rows at its next step."""
    batch.prev_done = batch.prev_done | np.isin(np.arange(batch.num_envs), rows)


def reset_jax_rows(batch: Any, rows: list[int]) -> object:
    """For a FunctionalJaxVectorEnv. Its `prev_done` would cost every other row a step."""
    random, at = sys.modules["jax"].random, np.array(rows)
    keys = random.split(random.fold_in(batch.rng, 1), batch.num_envs)  # its own stream stays
    batch.state = batch.state.at[at].set(batch.func_env.initial(keys)[at])
    batch.steps, batch.prev_done = batch.steps.at[at].set(0), batch.prev_done.at[at].set(False)
    return batch.func_env.observation(batch.state, keys)


def divert_next_step(batch: Any, rows: list[int]) -> None:
    """Have an AsyncVectorEnv reset these rows at its next step."""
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
