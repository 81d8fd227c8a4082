"""The guard around a whole batch. It screens with array operations, and visits only bad rows."""

import contextlib
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ..core.guard import Limits
from ..errors import warn
from ..faults import ABSENT, Transition
from ..options import CHECK_OPTIONS, Options
from ..recovery import Stats, messages
from ..spaces import batch_of, boxes, get, replace, row_of, stack_rows, with_rows
from ..stack import has_sub_envs, layers
from ..values import NONE, Packed, pack
from .restarts import Restarts
from .result import BatchResult
from .rows import RowGuard
from .sub_envs import stats_of_sub_envs


class BatchGuard(RowGuard):
    """For a batch of NumPy arrays."""

    def __init__(
        self,
        env: Any,
        options: Options,
        limits: Limits,
        restarts: Restarts,
        spaces: tuple[gym.Space, gym.Space],
    ) -> None:
        """The spaces are those of one sub-env's observation and action."""
        super().__init__(env, options, limits, restarts)
        self._set_spaces(*spaces)
        self._sub_env_stats = stats_of_sub_envs(env) if has_sub_envs(env) else []
        own, defaults = options.pick(*CHECK_OPTIONS), Options().pick()
        if self._sub_env_stats and (names := [k for k in own if own[k] != defaults[k]]):
            warn(messages.SUB_ENVS_GUARDED.format(options=", ".join(names)))
        keepers = (type(layer).__name__ for one in self._sub_envs[:1] for layer in layers(one))
        if "RecordEpisodeStatistics" in keepers and not self._sub_env_stats:
            warn(messages.BELONGS_ABOVE.format(wrapper="RecordEpisodeStatistics"))
        self._starting = 0
        self._new_journal = self._new_batch_journal
        self.record_to(options)

    def admit(self, actions: object) -> Any:
        """The actions for the env. A bad one raises."""
        self._calls += 1
        sent = self._whole.action.screen(actions)
        if sent is None:
            actions, sent = self._inspect_actions(actions)
        self._sent, self._is_idle = sent, False
        return self._whole.to_env(actions)

    def admit_rows(self, actions: Sequence[Any]) -> list[Any]:
        """The same, for Dict or Tuple actions that come as one for each sub-env."""
        space, rows = self.check.acted, list(actions)
        mapped = self.admit(stack_rows(space, rows))
        for _, path, _ in boxes(space, "action"):
            rows = [replace(one, path, get(mapped, path)[at]) for at, one in enumerate(rows)]
        return rows

    def check_reset(self, result: BatchResult) -> None:
        """Check the rows that were reset. The others show again what was handed on for them."""
        self._sent, fresh = NONE, set(result.fresh)
        if self._last_good is not NONE and len(fresh) < self.size:
            held = batch_of(self._space, self._last_good)
            bad = self._bad_rows("observation", result.observations)
            stale = {row: row_of(self._space, held, row) for row in bad if row not in fresh}
            for row in stale:
                self._count_if_new(row_of(self._space, result.observations, row), stale[row], row)
            result.observations = with_rows(self._space, result.observations, stale)
        self._find_alarms(result.fresh)
        self._bad_resets = {row: n for row, n in self._bad_resets.items() if row not in fresh}
        others = {row: one for row, one in self._ending.items() if row not in fresh}
        self._ending = {}
        self._check(result, NONE)
        self._ending |= others

    def check_step(self, result: BatchResult) -> None:
        """Check a step, and repair it."""
        self._count_step(result.fresh)
        self._check(result, self._whole.reward.screen(result.rewards))
        if self._alarms:
            self._find_alarms(result.fresh)

    def _count_step(self, fresh: list[int]) -> None:
        """Where the next step resets a row, that row takes no step."""
        self._steps += self.size - len(fresh) * (self.restarts.mode == "NextStep")
        self._episodes, self._starting = self._episodes + self._starting, 0

    def _count_if_new(self, seen: object, held: object, row: int) -> None:
        """A row that was not reset may show a fault that no step has shown."""
        if not (state := self._states[row]).bad_steps:
            found = self.check.inspect(Transition(self._step_of(row), seen, sub_env=row))
            if found.faults:
                state.last_good = pack(held)
                self._conclude([self._with_terms(found)], None)

    def _inspect_actions(self, actions: object) -> tuple[object, Packed]:
        actions = self._whole.action.fill(actions)
        sent = pack(actions)
        for row in self._bad_rows("action", actions)[:1]:
            if self._journal is not None:
                self._journal.add(sent, NONE, NONE)
            action = row_of(self.check.action_space, actions, row)
            *_, refused = self.check.inspect_action(action, self._step_of(row), None, row)
            self._conclude(refused, None)
        return actions, sent

    def _check(self, result: BatchResult, paid: Packed | None) -> None:
        seen = self._whole.observation.screen(result.observations)
        asked = self.asked_masks() if self._ask_masks else ABSENT
        alarms = {row: one.read() for row, one in self._alarms.items()} if self._alarms else {}
        suspects = [row for row in alarms if alarms[row]] if alarms else []
        if self.check.masks.enabled:
            suspects += self.check.masks.suspects(result.observations, result.info_masks, asked)
        suspects += result.unsure
        for row, final in result.finals.items():
            if final is not ABSENT and self.check.observation.screen(final) is None:
                suspects.append(row)
        if journal := self._journal:
            raw = seen or pack(result.observations)
            if paid is NONE and len(result.fresh) < self.size:  # which is no step for the others
                journal.amend(raw)
            else:
                journal.add(self._sent, raw, paid or pack(result.rewards))
        if seen is None or paid is None or suspects or self._ending:
            self._recover(result, suspects, asked, alarms)
            seen = pack(result.observations)
        elif result.rewards is not None:
            self._returns.accept(result.rewards)
            self._states.clear()
        self._move_on(result.fresh, seen)
        if self.check.clip.plan:
            result.observations = self.check.clip(result.observations)
            for row, final in result.finals.items():
                result.finals[row] = final if final is ABSENT else self.check.clip(final)

    def _move_on(self, fresh: list[int], seen: Packed) -> None:
        self._last_good = seen
        if fresh:
            self._starting += len(fresh)
            rows: Any = fresh[0] if len(fresh) == 1 else np.array(fresh)  # the first is quicker
            self._born[rows] = self._calls
            self._returns.begin_episode(rows)
            for row in fresh if self._states else ():
                self._states.pop(row, None)
        if self._calls % 1000 == 1 and 0 < self._endless_at <= self._calls - self._born.min():
            self._warn_of_endless_episode()

    def _stats_beneath(self) -> list[Stats]:
        # Workers that are busy, dead or closed cannot be asked, so their last counts stand.
        if self._sub_env_stats and (self._is_idle or self._sub_envs):
            with contextlib.suppress(Exception):
                self._sub_env_stats = stats_of_sub_envs(self.env)
        return self._sub_env_stats
