"""The guard around a whole batch. It screens with array operations, and visits only bad rows."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np

from ..checks.fields import FieldCheck
from ..checks.masks import KEY, mask_row
from ..checks.simulator import MujocoAlarm
from ..checks.step import StepCheck
from ..checks.transition import ABSENT, Transition
from ..errors import warn
from ..incidents.batch_journal import BatchJournal
from ..options import CHECK_OPTIONS, Options
from ..recovery import messages, rules
from ..recovery.counts import Stats
from ..recovery.state import AgentState, BatchReturns
from ..spaces.actions import action_map
from ..spaces.fields import require_known_fields
from ..spaces.guarded import GuardedSpaces
from ..spaces.rows import row_of, with_rewards, with_rows
from ..stack import has_workers, local_sub_envs, sub_env_method
from ..values.arrays import number_or_nan
from ..values.packed import NONE, Packed, pack, unpack
from .guard import Guard, Limits, stats_of_sub_envs


@dataclasses.dataclass
class BatchResult:
    """What the batch returned from one call. The guard replaces the parts that it repairs."""

    observations: Any
    fresh: list[int]  # the rows whose observation is the first of an episode
    info_masks: object = ABSENT  # a mask for each row, or ABSENT for one that has none
    rewards: Any = None
    terminated: Any = None
    truncated: Any = None
    # The last observation of each row that ended and was reset in the same call, or ABSENT.
    finals: dict[int, Any] = dataclasses.field(default_factory=dict)
    notes: dict[int, dict[str, str]] = dataclasses.field(default_factory=dict)


class BatchGuard(Guard):
    """Its spaces are those of one sub-env. Each faulty row counts as a fault of its own."""

    def __init__(
        self, env: Any, options: Options, limits: Limits, observation: gym.Space, action: gym.Space
    ) -> None:
        require_known_fields(options, [observation], [action])
        self._size = size = env.num_envs
        super().__init__(env, options, limits, size)
        self._space = observation
        self.spaces = guarded = GuardedSpaces(observation, action, options)
        if guarded.invented_bounds:
            warn(messages.invented_bounds(guarded.invented_bounds))
        to_env = action_map(guarded.env_action, options.normalize_actions, (size,))
        self._whole = StepCheck(observation, guarded.action, to_env, options, (size,))
        self._row = StepCheck(observation, guarded.action, guarded.to_env, options)
        self.checks_masks = self._row.masks.enabled
        self._ask_masks = sub_env_method(env, "action_masks") if self.checks_masks else None
        self._sub_envs = local_sub_envs(env)
        self._alarms: dict[int, MujocoAlarm] = {}
        self._sub_env_stats = stats_of_sub_envs(env) if self._sub_envs or has_workers(env) else []
        own, defaults = options.pick(*CHECK_OPTIONS), Options().pick()
        if self._sub_env_stats and (names := [k for k in own if own[k] != defaults[k]]):
            warn(messages.sub_envs_guarded(names))

        self._calls = self._starting = 0
        self._born = np.zeros(size, int)  # the call in which each row's episode began
        self._earned = BatchReturns(size)
        self._sent, self._last_good = NONE, NONE
        self._states: dict[int | None, AgentState] = {}  # of the rows that the last step doubted
        self.record_to(options)

    def admit(self, actions: object) -> Any:
        """The actions for the env. A bad one raises."""
        self._calls += 1
        sent = self._whole.action.screen(actions)
        if sent is None:
            actions = self._whole.action.fill(actions)
            sent = pack(actions)
            for row in self._bad_rows(self._whole.action, actions)[:1]:
                if self._journal is not None:
                    self._journal.add(sent, NONE, NONE)
                action = row_of(self.spaces.action, actions, row)
                self._conclude(self._row.inspect_action(action, self._step_of(row), None, row)[2])
        self._sent = sent
        return self._whole.to_env(actions)

    def crash(self, error: Exception) -> NoReturn:
        """Record an exception of the batch, and raise it again."""
        self._conclude([self._crashed(self._row, Transition(self._calls), error)])
        raise error

    def check_reset(self, result: BatchResult) -> None:
        """Check the rows that were reset. The others show again what was handed on for them."""
        self._sent = NONE
        if self._last_good is not NONE and len(result.fresh) < self._size:
            held = unpack(self._last_good)
            stale = {*self._bad_rows(self._whole.observation, result.observations)} - {
                *result.fresh
            }
            rows = {row: row_of(self._space, held, row) for row in stale}
            result.observations = with_rows(self._space, result.observations, rows)
        self._find_alarms(result.fresh)
        self._check(result, NONE)

    def check_step(self, result: BatchResult) -> None:
        """Check a step, and repair it."""
        self._steps += self._size - len(result.fresh) + len(result.finals)
        self._episodes, self._starting = self._episodes + self._starting, 0
        self._check(result, self._whole.reward.screen(result.rewards))
        if self._alarms:
            self._find_alarms(result.fresh)
        if self._calls % 1000 == 1 and 0 < self._endless_at <= self._calls - self._born.min():
            self._warn_of_endless_episode()

    def _check(self, result: BatchResult, paid: Packed | None) -> None:
        seen = self._whole.observation.screen(result.observations)
        asked = list(self._ask_masks()) if self._ask_masks else ABSENT
        alarms = {row: text for row, alarm in self._alarms.items() if (text := alarm.read())}
        suspects = list(alarms)
        if self.checks_masks:
            suspects += self._row.masks.suspects(result.observations, result.info_masks, asked)
        for row, final in result.finals.items():
            if final is not ABSENT and self._row.observation.screen(final) is None:
                suspects.append(row)
        if self._journal is not None:
            self._journal.add(
                self._sent, seen or pack(result.observations), paid or pack(result.rewards)
            )
        if seen is None or paid is None or suspects:
            self._recover(result, suspects, asked, alarms)
            seen = pack(result.observations)
        elif result.rewards is not None:
            self._earned.accept(result.rewards)
            self._states = {}
        self._last_good = seen
        if result.fresh:
            self._begin_episodes(result.fresh)
        if self.spaces.clip.plan:
            result.observations = self.spaces.clip(result.observations)
            for row, final in result.finals.items():
                result.finals[row] = final if final is ABSENT else self.spaces.clip(final)

    def _recover(
        self, result: BatchResult, suspects: list[int], asked: object, alarms: dict[int, str]
    ) -> None:
        whole, is_step = self._whole, result.rewards is not None
        observations, rewards = (
            whole.observation.fill(result.observations),
            whole.reward.fill(result.rewards),
        )
        rows = {*suspects, *self._bad_rows(whole.observation, observations)}
        rows = (
            rows.union(self._bad_rows(whole.reward, rewards)) if is_step else rows & {*result.fresh}
        )
        inspections = [
            self._row.inspect(one) for one in self._transitions(result, sorted(rows), asked, alarms)
        ]
        if is_step:
            self._doubt(rows)
            paying = [(one.raw.sub_env, one) for one in inspections if one.raw.reward is not ABSENT]
            earned = {row: 0.0 if one.faults else one.reward for row, one in paying}
            self._earned.accept(with_rewards(rewards, earned) if earned else rewards)
        seen, paid = {}, {}
        for found in inspections:
            (one,), response = self._conclude([found])
            row: Any = one.sub_env
            (result.finals if one.step and row in result.finals else seen)[row] = one.observation
            if one.reward is not found.raw.reward:
                paid[row] = number_or_nan(one.reward)
            if response is not None:
                result.notes[row] = one.info["nanguard"]
        result.observations = with_rows(self._space, observations, seen)
        result.rewards = with_rewards(rewards, paid) if paid else rewards

    def _transitions(
        self, result: BatchResult, rows: list[int], asked: object, alarms: dict[int, str]
    ) -> Iterator[Transition]:
        """Each row's step or reset; or both, if it ended and was reset in the same call."""
        actions, fresh = unpack(self._sent) if rows else None, set(result.fresh)
        for row in rows:
            in_info = mask_row(result.info_masks, row)
            one = Transition(
                0,
                row_of(self._space, result.observations, row),
                ABSENT if result.rewards is None else result.rewards[row],
                info={} if in_info is ABSENT else {KEY: in_info},
                mask=mask_row(asked, row),
                alarm=alarms.get(row, ""),
                sub_env=row,
            )
            if row in result.finals or row not in fresh:
                yield one._replace(
                    step=self._step_of(row),
                    observation=result.finals.get(row, one.observation),
                    terminated=result.terminated[row],
                    truncated=result.truncated[row],
                    action=pack(row_of(self.spaces.action, actions, row)),
                )
                one = one._replace(reward=ABSENT, alarm="")
            if row in fresh:
                yield one

    def _doubt(self, rows: set[int]) -> None:
        """Give these rows a state of their own. Any other has had a healthy step."""
        held, earlier = unpack(self._last_good) if rows else None, self._states
        self._states = {
            row: AgentState(
                None if held is None else pack(row_of(self._space, held, row)),
                earlier[row].bad_steps if row in earlier else 0,
            )
            for row in rows
        }

    def _begin_episodes(self, rows: list[int]) -> None:
        self._starting += len(rows)
        for row in rows:
            self._born[row] = self._calls
            self._earned.begin_episode(row)
            self._states.pop(row, None)

    def _find_alarms(self, rows: list[int]) -> None:
        for row in rows if self._sub_envs else ():
            if alarm := MujocoAlarm.find(self._sub_envs[row].unwrapped):
                self._alarms[row] = alarm

    def _bad_rows(self, field: FieldCheck, batch: object) -> list[int]:
        bad = field.bad_rows(batch)
        if bad is None:  # no row can be told from another, so none can be bridged
            self._states = {None: AgentState(bad_steps=rules.MAX_BRIDGED)}
            self._conclude([self._row.blame(Transition(self._calls), field.faults(batch))])
        return [] if bad is None else np.flatnonzero(bad).tolist()

    def _step_of(self, row: int) -> int:
        return self._calls - int(self._born[row])

    def _stats_beneath(self) -> list[Stats]:
        if self._sub_env_stats:  # once the workers are gone, their last counts stand
            with contextlib.suppress(Exception):
                self._sub_env_stats = stats_of_sub_envs(self.env)
        return self._sub_env_stats

    def _new_journal(self, max_mb: float) -> BatchJournal:
        return BatchJournal(self.spaces.action, self._space, max_mb, str(self.limits.replay))

    def _state_of(self, transition: Transition) -> AgentState:
        is_reset = transition.step == 0 and transition.sub_env is not None
        return AgentState() if is_reset else self._states.get(transition.sub_env) or AgentState()

    def _returns(self) -> list[BatchReturns]:
        return [self._earned]
