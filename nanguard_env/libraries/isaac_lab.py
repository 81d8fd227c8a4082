"""The insides of Isaac Lab that we rely on. mjlab has the same."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..patches import replaced
from ..values.tensors import writable


@contextlib.contextmanager
def counted_as_failures(env: Any, rows: list[int]) -> Iterator[None]:
    """If these rows time out in this block, the env's own logs take them for terminated.

    Its tasks read those flags as they reset a row, and count a time-out as a success.
    """
    if not hasattr(env, "_reset_idx"):
        yield
        return
    reset_rows = env._reset_idx

    def reset_failed_rows(*args: object, **keywords: object) -> object:
        with _terminated(env, rows):
            return reset_rows(*args, **keywords)

    with replaced(env, "_reset_idx", reset_failed_rows):
        yield


@contextlib.contextmanager
def _terminated(env: Any, rows: list[int]) -> Iterator[None]:
    """The trainer must still get a truncation, so the flags are put back."""
    flags = [getattr(env, name, None) for name in ("reset_terminated", "reset_time_outs")]
    terminated, timed_out = flags
    if terminated is None or timed_out is None:
        yield
        return
    before = terminated[rows], timed_out[rows]
    with writable(timed_out):
        terminated[rows], timed_out[rows] = before[0] | before[1], False
    try:
        yield
    finally:
        with writable(timed_out):
            terminated[rows], timed_out[rows] = before
