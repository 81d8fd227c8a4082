"""The calling convention of `check`, over a guarded batch."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import batch_space

from ..batch.guard import BatchGuard
from ..batch.infos import masks_in
from ..batch.layouts.sb3 import SB3Layout
from ..batch.restarts import with_info
from ..batch.result import ended_rows
from ..batch.rows import stack_rows
from ..core.agents import ByAgent
from ..faults import ABSENT, KEY, Transition, info_mask, mask_row
from ..stack import is_rsl
from ..values.tensors import mapped, on_host, parts_of, rebuilt


class BatchDriver:
    """The agent None sees the whole batch, and acts for it in a Box. Otherwise each row acts."""

    agents = [None]

    def __init__(self, guard: BatchGuard, guarded: Any) -> None:
        self._guard, self._guarded, self.steps = guard, guarded, 0
        self._acts_at_once = isinstance(space := guard.check.action_space, spaces.Box)
        self._batched = batch_space(space, guard.size)

    def spaces(self, agent: Hashable) -> tuple[Space, Space, Space]:
        check = self._guard.check
        return *check.declared_spaces, self._batched if agent is None else check.action_space

    def reset(self, seed: int | None) -> list[Transition]:
        env = self._guarded
        with self._past_faults():
            if isinstance(self._guard.layout, SB3Layout):
                if seed is not None:
                    env.seed(seed)
                return self._views(env.reset(), None, env.reset_infos)
            if is_rsl(env):
                if hasattr(env, "reset"):
                    env.reset()
                returned = env.get_observations()
            else:
                returned = env.reset(seed=seed)
            observations, infos = with_info(self._guard.check.observed, returned)
            return self._views(observations, None, infos or {})
        return []

    def step(self, actions: ByAgent) -> tuple[list[Transition], bool]:
        """The batch plays on through its endings, unless it leaves the resets to its caller."""
        self.steps += 1
        with self._past_faults():
            observations, rewards, *flags, infos = self._guarded.step(self._batch(actions))
            ended = ended_rows(on_host(flags[0]), on_host(flags[-1]))
            if isinstance(infos, list | tuple):
                firsts = self._guarded.reset_infos
                infos = [firsts[row] if row in ended else one for row, one in enumerate(infos)]
            is_over = bool(ended) and self._guard.layout.mode == "Disabled"
            return self._views(observations, rewards, infos), is_over
        return [], True

    def _batch(self, actions: ByAgent) -> Any:
        rows, guard = list(actions.values()), self._guard
        if isinstance(guard.layout, SB3Layout):
            is_nested = isinstance(guard.check.acted, spaces.Dict | spaces.Tuple)
            return rows[0] if self._acts_at_once else rows if is_nested else np.array(rows)
        batch = rows[0] if self._acts_at_once else _arrays(stack_rows(guard.check.acted, rows))
        return mapped(guard.screen.to_device, batch)

    def _views(self, observations: Any, rewards: Any, infos: Any) -> list[Transition]:
        observations = on_host(observations)
        views = [Transition(0, observations, on_host(rewards), acts_next=self._acts_at_once)]
        if self._acts_at_once:
            return views
        masks = self._masks(observations, infos)
        rows = range(self._guard.size)
        return views + [
            Transition(0, None, None, mask=mask_row(masks, at), agent=at) for at in rows
        ]

    def _masks(self, observations: Any, infos: Any) -> object:
        if (asked := self._guard.asked_masks()) is not ABSENT:
            return asked
        if isinstance(observations, dict) and KEY in observations:
            return observations[KEY]
        if isinstance(infos, dict):
            return masks_in({key: on_host(infos[key]) for key in (KEY, f"_{KEY}") if key in infos})
        return list(map(info_mask, infos))

    @contextlib.contextmanager
    def _past_faults(self) -> Iterator[None]:
        """A guard around a batch passes on an exception that it has recorded."""
        before = self._guard.stats()["raised"]
        try:
            yield
        except Exception:
            if self._guard.stats()["raised"] == before:
                raise


def _arrays(batch: Any) -> Any:
    if isinstance(batch, list):
        return np.array(batch)
    parts = {key: _arrays(part) for key, part in parts_of(batch)}
    return rebuilt(batch, parts)
