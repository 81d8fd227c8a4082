"""The guard around a whole batch. It screens with array operations, and visits only bad rows."""

import contextlib
import dataclasses
import functools
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from ..checks import ABSENT, KEY, Inspection, MujocoAlarm, StandaloneCheck, Transition, mask_row
from ..errors import warn
from ..incidents import BatchJournal
from ..options import CHECK_OPTIONS, Options
from ..recovery import AgentState, BatchReturns, Stats, messages, rules
from ..spaces import (
    boxes,
    get,
    replace,
    require_known_fields,
    row_of,
    stack_rows,
    unpack_as,
    with_rewards,
    with_rows,
)
from ..stack import has_workers, local_sub_envs, reward_space, sub_env_method
from ..values import NONE, Packed, number_or_nan, pack
from .guard import Guard, Limits
from .sub_envs import stats_of_sub_envs


@dataclasses.dataclass(slots=True)
class BatchResult:
    """What the batch returned from one call. The guard replaces the parts that it repairs."""

    observations: Any
    fresh: list[int]  # the rows whose observation is the first of an episode
    info_masks: object = ABSENT  # a mask for each row, or ABSENT for one that has none
    rewards: Any = None
    terminated: Any = None
    truncated: Any = None
    unsure: Sequence[int] = ()  # the rows with NaN for a flag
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
        paid = reward_space(env)
        self.check = self._new_check(observation, action, paid)
        self._whole = StandaloneCheck(
            observation, action, options, size, paid=paid, scales=self.check.scales
        )
        self._ask_masks = self.check.masks.enabled and sub_env_method(env, "action_masks")
        self._sub_envs = local_sub_envs(env)
        self._alarms: dict[int, MujocoAlarm] = {}
        self._sub_env_stats = stats_of_sub_envs(env) if self._sub_envs or has_workers(env) else []
        own, defaults = options.pick(*CHECK_OPTIONS), Options().pick()
        if self._sub_env_stats and (names := [k for k in own if own[k] != defaults[k]]):
            warn(messages.SUB_ENVS_GUARDED.format(options=", ".join(names)))

        self._calls = self._starting = 0
        self._born = np.zeros(size, int)  # the call in which each row's episode began
        self._returns = BatchReturns(size)
        self._sent, self._last_good, self._is_idle = NONE, NONE, True
        spaces = self.check.action_space, observation
        self._new_journal = functools.partial(BatchJournal, spaces, str(limits.replay))
        self.record_to(options)

    def admit(self, actions: object) -> Any:
        """The actions for the env. A bad one raises."""
        self._calls += 1
        sent = self._whole.action.screen(actions)
        if sent is None:
            actions = self._whole.action.fill(actions)
            sent = pack(actions)
            for row in self._bad_rows("action", actions)[:1]:
                if self._journal is not None:
                    self._journal.add(sent, NONE, NONE)
                action = row_of(self.check.action_space, actions, row)
                *_, refused = self.check.inspect_action(action, self._step_of(row), None, row)
                self._conclude(refused, None)
        self._sent, self._is_idle = sent, False
        return self._whole.to_env(actions)

    def admit_rows(self, actions: Sequence[Any]) -> list[Any]:
        """The same, for Dict or Tuple actions that come as one for each sub-env."""
        space, rows = self.check.acted, list(actions)
        mapped = self.admit(stack_rows(space, rows))
        for _, path, _ in boxes(space, "action"):
            rows = [replace(one, path, get(mapped, path)[at]) for at, one in enumerate(rows)]
        return rows

    def call(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Call a method of the env. An exception is recorded, and raised again."""
        self._is_idle = False
        try:
            returned = method(*args, **kwargs)
        except multiprocessing.TimeoutError:  # the caller's own limit on a wait for workers
            raise
        except Exception as error:
            self._conclude([self._crashed(self.check, Transition(self._calls), error)], None)
            raise
        self._is_idle = True
        return returned

    def check_reset(self, result: BatchResult) -> None:
        """Check the rows that were reset. The others show again what was handed on for them."""
        self._sent = NONE
        if self._last_good is not NONE and len(result.fresh) < self._size:
            held = unpack_as(self._space, self._last_good)
            bad = self._bad_rows("observation", result.observations)
            stale = {row: row_of(self._space, held, row) for row in bad if row not in result.fresh}
            result.observations = with_rows(self._space, result.observations, stale)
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
        asked = list(self.call(self._ask_masks)) if self._ask_masks else ABSENT
        alarms = {row: one.read() for row, one in self._alarms.items()} if self._alarms else {}
        suspects = [row for row in alarms if alarms[row]] if alarms else []
        if self.check.masks.enabled:
            suspects += self.check.masks.suspects(result.observations, result.info_masks, asked)
        suspects += result.unsure
        for row, final in result.finals.items():
            if final is not ABSENT and self.check.observation.screen(final) is None:
                suspects.append(row)
        if journal := self._journal:
            journal.add(self._sent, seen or pack(result.observations), paid or pack(result.rewards))
        if seen is None or paid is None or suspects:
            self._recover(result, suspects, asked, alarms)
            seen = pack(result.observations)
        elif result.rewards is not None:
            self._returns.accept(result.rewards)
            self._states.clear()
        self._last_good = seen
        self._starting += len(result.fresh)
        for row in result.fresh:
            self._born[row] = self._calls
            self._returns.begin_episode(row)
            self._states.pop(row, None)
        if self.check.clip.plan:
            result.observations = self.check.clip(result.observations)
            for row, final in result.finals.items():
                result.finals[row] = final if final is ABSENT else self.check.clip(final)

    def _recover(
        self, result: BatchResult, suspects: list[int], asked: object, alarms: dict[int, str]
    ) -> None:
        observations = self._whole.observation.fill(result.observations)
        is_vector = self._pays_vectors(result.rewards)
        reward_field = "objectives" if is_vector else "reward"
        rewards = getattr(self._whole, reward_field).fill(result.rewards)
        rows = {*suspects, *self._bad_rows("observation", observations)}
        if rewards is None:
            rows &= set(result.fresh)
        else:
            rows.update(self._bad_rows(reward_field, rewards))
        found = list(
            map(self.check.inspect, self._transitions(result, sorted(rows), asked, alarms))
        )
        if rewards is not None:
            self._single_out(rows, found, rewards)
        seen: dict[int, object] = {}
        paid: dict[int, object] = {}
        for inspection in found:
            row, is_first = inspection.raw.sub_env or 0, inspection.raw.step == 0
            if is_first:
                self._states[row].begin_episode()
            (one,), _ = self._conclude([inspection], None)
            if one.observation is not inspection.raw.observation:
                into = seen if is_first or row not in result.finals else result.finals
                into[row] = one.observation
            if one.reward is not inspection.raw.reward:
                paid[row] = one.reward if is_vector else number_or_nan(one.reward)
            if not is_first and row in result.unsure:
                result.terminated, result.truncated = map(
                    np.array, (result.terminated, result.truncated)
                )
                result.terminated[row], result.truncated[row] = one.terminated, one.truncated
            if one.note and self.options.annotate_info:
                result.notes[row] = one.note
        result.observations = with_rows(self._space, observations, seen)
        result.rewards = with_rewards(rewards, paid)

    def _single_out(self, rows: set[int], found: list[Inspection], rewards: object) -> None:
        """Count the step's healthy rewards, and give these rows a state. The rest need none."""
        paying = (one for one in found if one.raw.reward is not ABSENT)
        if self._pays_vectors(rewards):
            unpaid = {
                one.raw.sub_env or 0: 0.0 for one in paying if one.reward is None or one.faults
            }
            self._returns.accept_objectives(np.asarray(with_rewards(rewards, unpaid), float))
        else:
            healthy = {
                one.raw.sub_env or 0: 0.0 if one.faults else one.reward or 0.0 for one in paying
            }
            self._returns.accept(with_rewards(rewards, healthy))
        bad_steps = {row: self._states[row].bad_steps for row in rows}
        held = unpack_as(self._space, self._last_good) if rows else None
        worst = self._returns.worst()
        self._states.clear()
        for row in rows:
            state = self._states[row] = AgentState(*worst)
            state.last_good = None if held is None else pack(row_of(self._space, held, row))
            state.bad_steps = bad_steps[row]

    def _transitions(
        self, result: BatchResult, rows: list[int], asked: object, alarms: dict[int, str]
    ) -> Iterator[Transition]:
        """Each row's step or reset; or both, if it ended and was reset in the same call."""
        actions = unpack_as(self.check.acted, self._sent) if rows else None
        fresh = set(result.fresh)
        for row in rows:
            seen = row_of(self._space, result.observations, row)
            reward = ABSENT if result.rewards is None else result.rewards[row]
            info = {KEY: mask_row(result.info_masks, row)}
            one = Transition(0, seen, reward, info=info, mask=mask_row(asked, row), sub_env=row)
            one = one._replace(alarm=alarms.get(row, ""))
            if row in result.finals or row not in fresh:
                yield one._replace(
                    step=self._step_of(row),
                    observation=result.finals.get(row, one.observation),
                    terminated=result.terminated[row],
                    truncated=result.truncated[row],
                    action=pack(row_of(self.check.action_space, actions, row)),
                )
                one = one._replace(reward=ABSENT, alarm="")
            if row in fresh:
                yield one

    def _pays_vectors(self, rewards: Any) -> bool:
        vectors = self._whole.objectives
        return bool(vectors and vectors.fits(rewards) and np.ndim(rewards) > 1)

    def _find_alarms(self, rows: list[int]) -> None:
        for row in rows if self._sub_envs else ():
            if alarm := MujocoAlarm.find(self._sub_envs[row].unwrapped):
                self._alarms[row] = alarm

    def _bad_rows(self, name: str, batch: object) -> list[int]:
        field = getattr(self._whole, name)
        bad = field.bad_rows(batch)
        if bad is None:  # no row can be told from another, so none can be bridged
            self._states[None].bad_steps = rules.MAX_BRIDGED + self._frames
            self._conclude([self.check.blame(Transition(self._calls), field.faults(batch))], None)
        return [] if bad is None else np.flatnonzero(bad).tolist()

    def _step_of(self, row: int) -> int:
        return self._calls - int(self._born[row])

    def _stats_beneath(self) -> list[Stats]:
        # Workers that are busy, dead or closed cannot be asked, so their last counts stand.
        if self._sub_env_stats and (self._is_idle or self._sub_envs):
            with contextlib.suppress(Exception):
                self._sub_env_stats = stats_of_sub_envs(self.env)
        return self._sub_env_stats
