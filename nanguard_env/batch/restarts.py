"""The ways in which a batch can restart some of its sub-envs, and reading what those return."""

import functools
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from ..errors import NanGuardError
from ..recovery import messages
from ..values import describe
from ..values.tensors import on_host
from .infos import info_of
from .rows import row_count, row_of
from .screen import NumpyScreen

Way = Callable[[list[int]], Any]


class Restarts(NamedTuple):
    """An adapter gives only ways that are known to leave the other rows alone."""

    now: Way | None = None  # resets the rows, and returns their observations
    at_next_step: Way | None = None  # has the batch reset them, as if they had ended
    time_out: Way | None = None  # has the env itself end and reset them, within a step or two
    while_timing_out: Callable[[list[int]], AbstractContextManager[None]] | None = None
    # Whether the ways above may, for now, only be given all rows. It is told if any has ended yet.
    end_together: Callable[[bool], bool] | None = None

    @property
    def is_possible(self) -> bool:
        return bool(self.now or self.at_next_step or self.time_out)


def by_indices(restart: Callable[[Any], Any], screen: NumpyScreen) -> Way:
    """The way of a function that takes the rows as an array, on the batch's device."""
    return functools.partial(_call_with_indices, restart, screen)


def _call_with_indices(
    restart: Callable[[Any], Any], screen: NumpyScreen, rows: list[int]
) -> object:
    return restart(screen.to_device(np.array(rows, np.int64)))


def with_info(space: Space, returned: Any) -> tuple[Any, Any]:
    """The observations and the info, of a call that may return only the first."""
    is_pair = isinstance(returned, tuple) and len(returned) == 2
    if is_pair and isinstance(space, spaces.Tuple):
        is_pair = isinstance(returned[0], tuple)
    return returned if is_pair and isinstance(returned[1], Mapping | None) else (returned, None)


def first_steps(space: Space, returned: Any, rows: list[int], size: int) -> list[tuple[Any, Any]]:
    """The observation and info of each row. A restart returns those rows, or the whole batch."""
    batch, infos = with_info(space, returned)
    batch = on_host(batch)
    try:
        count = len(batch) if isinstance(batch, list) else row_count(batch)
        places = {len(rows): range(len(rows)), size: rows}[count]
        if isinstance(batch, list):
            return [with_info(space, batch[at]) for at in places]
        found = [row_of(space, batch, at) for at in places]
    except (LookupError, TypeError):
        told = messages.BAD_RESTART.format(rows=len(rows), size=size, found=describe(batch))
        raise NanGuardError(told) from None
    return [(one, info_of(infos or {}, at)) for one, at in zip(found, places, strict=True)]
