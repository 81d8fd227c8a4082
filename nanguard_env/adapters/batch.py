"""The guard around a whole batch. It screens with array operations, and visits only bad rows."""

import copy
import dataclasses
from collections import deque
from collections.abc import Mapping
from typing import Any, NoReturn

import gymnasium as gym
import numpy as np
from gymnasium import Space

from ..errors import NanGuardError, warn
from ..faults import advice
from ..faults.inspectors import Inspector, inspector, reward_inspector
from ..faults.masks import KEY, NO_MASK, mask_row, observed_mask
from ..faults.options import Options
from ..faults.referee import MAX_BRIDGED, Referee
from ..faults.seat import ABSENT, Seat, Turn
from ..incidents.journal import LEAD_UP_STEPS
from ..incidents.recipe import Recipe, layers
from ..incidents.recorder import Recorder
from ..spaces.actions import action_map
from ..spaces.fields import children
from ..spaces.frozen import NONE, Frozen, freeze, thaw
from ..wrappers.base import true_action_space
from ..wrappers.check_finite import warn_of_wrappers_beneath
from .presentation import Presentation
from .sub_envs import sub_env_method

_NO_ROWS = np.zeros(0, int)


@dataclasses.dataclass
class Outcome:
    """What the batch returned from one call. `Batch` repairs it in place."""

    observations: Any
    rewards: Any = None
    terminated: Any = None
    truncated: Any = None
    fresh: np.ndarray = dataclasses.field(default_factory=_NO_ROWS.view)
    """The rows whose observation is the first of an episode."""
    finals: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The last observation of each row that ended and was reset in the same call, or ABSENT."""
    info_masks: tuple[Any, Any] | None = None
    """The masks in the infos, and which rows have one."""
    notes: dict[int, dict[str, str]] = dataclasses.field(default_factory=dict)


class _RecentCalls:
    def __init__(self, space: Space, action_space: Space, max_mb: float) -> None:
        self._spaces, self._max_bytes = (action_space, space), max_mb * 1e6
        self.calls: deque[tuple[Frozen, Frozen, Frozen]] = deque(maxlen=1)

    def fit(self) -> None:
        cost = 500 + sum(len(part[1]) for part in self.calls[-1])
        self.calls = deque(self.calls, int(min(max(self._max_bytes / cost, 1), LEAD_UP_STEPS)))

    def lead_up(self, seat: Seat) -> list[tuple[Any, Any, Any]]:
        if seat.sub_env is None:
            return []
        spaces = (*self._spaces, None)
        return [
            tuple(_row(s, thaw(part), seat.sub_env) for s, part in zip(spaces, call, strict=True))
            for call in self.calls
        ]

    def log(self) -> str:
        return (
            "a guard around a whole batch recorded it, and such a guard sees neither the seeds nor "
            "the generators of the sub-envs. For an incident that replays, guard each sub-env: "
            "make_vec_env(lambda: nanguard_env.guard(make_env()), n_envs=8), or "
            "gymnasium.make_vec(nanguard_env.register(env_id), 8)"
        )


class Batch:
    def __init__(
        self, env: Any, observation_space: Space, action_space: Space, options: Options
    ) -> None:
        """The spaces are those of one sub-env."""
        options.require_known_fields([observation_space], [action_space])
        warn_of_wrappers_beneath(env)
        action_space = _true_action_space(env, action_space)
        self._size = size = env.num_envs
        self._space = observation_space
        self.shown = shown = Presentation(observation_space, action_space, options)
        if shown.invented_bounds:
            warn(advice.invented_bounds(shown.invented_bounds))
        normalize = options.normalize_actions
        self._to_env = action_map(shown.env_action_space, normalize, (size,))
        self._seat = Seat(observation_space, shown.action_space, options)
        self._seat.to_env = action_map(shown.env_action_space, normalize)
        self._observations = inspector(observation_space, "observation", options, (size,))
        self._actions = inspector(shown.action_space, "action", options, (size,))
        self._rewards = reward_inspector(options, (size,))
        self._ask_masks = sub_env_method(env, "action_masks") if self._seat.mask_rule else None
        self.checks_masks = self._seat.mask_rule is not None

        self.referee = Referee(options, size)
        self._recent = _RecentCalls(observation_space, shown.action_space, options.max_history_mb)
        if options.record_dir is not None:
            self.referee.recorder = Recorder(options, Recipe(env), self._recent)
        self._calls = self._starting = 0
        self._born = np.zeros(size, int)  # the call in which each row's episode began
        self._streaks: dict[int, tuple[int, int]] = {}  # row: (call, faulty steps up to it)
        self._returns, self._worst_rewards, self._worst_returns = np.zeros((3, size))
        self._sent = NONE
        self._asked: Any = None
        self._last_good: Frozen | None = None

    def act(self, actions: Any) -> Any:
        """The actions for the env. A bad one raises."""
        self._calls += 1
        sent = self._actions.screen(actions)
        if sent is None:
            actions = self._actions.fill(actions)
            self._sent = sent = freeze(actions)
            for row in self._bad_rows(self._actions, actions)[:1]:
                action = _row(self.shown.action_space, actions, row)
                turn = self.referee.vet(self._seat_of(row), action, self._step_of(row))[2]
                self._recent.calls.append((sent, NONE, NONE))
                self.referee.settle([turn] if turn else [])
        self._sent = sent
        return self._to_env(actions) if self._to_env else actions

    def crash(self, error: Exception) -> NoReturn:
        """Record an exception of the batch, and raise it again."""
        if not isinstance(error, NanGuardError):
            turn = self.referee.crashed(self._seat_of(None), NONE, error, self._calls)
            self.referee.settle([turn])
        raise error

    def check_reset(self, outcome: Outcome) -> None:
        self._sent = NONE
        if self._last_good is not None and len(outcome.fresh) < self._size:
            # The other rows show their last observation again, which was judged then.
            held, bad = (
                thaw(self._last_good),
                self._bad_rows(self._observations, outcome.observations),
            )
            stale = {row: _row(self._space, held, row) for row in bad if row not in outcome.fresh}
            outcome.observations = _with_rows(self._space, outcome.observations, stale)
        self._check(outcome, NONE)

    def check_step(self, outcome: Outcome) -> None:
        totals, referee = self.referee.tally.totals, self.referee
        totals["steps"] += self._size - len(outcome.fresh) + len(outcome.finals)
        totals["episodes"] += self._starting
        self._starting = 0
        self._check(outcome, self._rewards.screen(outcome.rewards))
        if self._calls % 1000 == 1:
            self._recent.fit()
            if 0 < referee.endless_at <= self._calls - self._born.min():
                referee.warn_of_endless_episode()

    def _check(self, outcome: Outcome, paid: Frozen | None) -> None:
        seen = self._observations.screen(outcome.observations)
        suspects = self._bad_mask_rows(outcome) if self.checks_masks else []
        if outcome.rewards is None:
            suspects = [row for row in suspects if row in outcome.fresh]
        if outcome.finals:
            finals = {row: final for row, final in outcome.finals.items() if final is not ABSENT}
            screen = self._seat.observations.screen
            suspects += [row for row, final in finals.items() if screen(final) is None]
        if seen is None or paid is None or suspects:
            seen = self._repair(outcome, suspects)
        else:
            self._recent.calls.append((self._sent, seen, paid))
            if outcome.rewards is not None:
                self._earn(outcome.rewards)
        self._last_good = seen
        if len(outcome.fresh):
            self._born[outcome.fresh], self._returns[outcome.fresh] = self._calls, 0
            self._starting += len(outcome.fresh)
        if self.shown.clip.plan:
            outcome.observations = self.shown.clip(outcome.observations)
            for row, final in outcome.finals.items():
                outcome.finals[row] = final if final is ABSENT else self.shown.clip(final)

    def _repair(self, outcome: Outcome, suspects: list[int]) -> Frozen:
        raw, raw_rewards = outcome.observations, outcome.rewards
        self._recent.calls.append((self._sent, freeze(raw), freeze(raw_rewards)))
        observations = self._observations.fill(raw)
        rows = {*suspects, *self._bad_rows(self._observations, observations)}
        if raw_rewards is not None:
            outcome.rewards = self._rewards.fill(raw_rewards)
            rows.update(self._bad_rows(self._rewards, outcome.rewards))
            healthy = np.array(outcome.rewards)
            healthy[list(rows)] = 0
            self._earn(healthy)
        self.referee.worst_reward = float(self._worst_rewards.min())
        self.referee.worst_return = float(self._worst_returns.min())

        held = thaw(self._last_good) if rows and self._last_good else None
        actions, fresh = thaw(self._sent) if rows else None, set(outcome.fresh.tolist())
        repaired: dict[int, Any] = {}
        paid = {}
        for row in sorted(rows):
            observation = _row(self._space, raw, row)
            if row in outcome.finals or row not in fresh:
                turn = self._step_turn(outcome, row, observation, raw_rewards, actions, held)
                self._judge(turn, outcome)
                paid[row] = turn.reward
                (outcome.finals if row in outcome.finals else repaired)[row] = turn.observation
            if row in fresh:
                is_paid = raw_rewards is not None and row not in outcome.finals
                turn = Turn(
                    self._seat_of(row), 0, observation, raw_rewards[row] if is_paid else ABSENT
                )
                self._judge(self._with_masks(turn, outcome, row), outcome)
                paid.update({row: turn.reward} if is_paid else {})
                repaired[row] = turn.observation
        outcome.observations = _with_rows(self._space, observations, repaired)
        if paid:
            rewards = np.array(outcome.rewards)
            for row, reward in paid.items():
                rewards[row] = reward
            outcome.rewards = rewards.astype(float) if rewards.dtype.kind == "O" else rewards
        return freeze(outcome.observations)

    def _step_turn(
        self, outcome: Outcome, row: int, observation: Any, rewards: Any, actions: Any, held: Any
    ) -> Turn:
        seat = self._seat_of(row)
        seat.last_good = None if held is None else freeze(_row(self._space, held, row))
        call, streak = self._streaks.get(row, (0, 0))
        seat.streak = streak if call == self._calls - 1 > self._born[row] else 0
        turn = Turn(
            seat,
            self._step_of(row),
            outcome.finals.get(row, observation),
            rewards[row],
            outcome.terminated[row],
            outcome.truncated[row],
            action=freeze(_row(self.shown.action_space, actions, row)),
        )
        return self._with_masks(turn, outcome, row)

    def _judge(self, turn: Turn, outcome: Outcome) -> None:
        turn.examine()
        row = turn.seat.sub_env
        if turn.faults and row is not None:
            self.referee.settle([turn])
            self._streaks[row] = self._calls, turn.seat.streak
            outcome.notes[row] = turn.info["nanguard"]

    def _earn(self, rewards: Any) -> None:
        rewards = np.asarray(rewards, np.float64).ravel()
        self._returns += rewards
        np.minimum(self._worst_rewards, rewards, out=self._worst_rewards)
        np.minimum(self._worst_returns, self._returns, out=self._worst_returns)

    def _bad_rows(self, field: Inspector, batch: Any) -> list[int]:
        bad = field.bad_rows(batch)
        if bad is None:  # no row can be told from another, so none can be bridged
            turn = Turn(self._seat_of(None), self._calls)
            turn.add(field.faults(batch))
            turn.seat.streak = MAX_BRIDGED
            self.referee.settle([turn])
        return [] if bad is None else np.flatnonzero(bad).tolist()

    def _bad_mask_rows(self, outcome: Outcome) -> list[int]:
        seat, bad = self._seat, []
        self._asked = list(self._ask_masks()) if self._ask_masks else None
        if seat.mask_rule and self._asked is not None:
            bad.append(seat.mask_rule.bad_rows(self._asked))
        for _, path, rule in seat.observed_masks:
            masks = observed_mask(outcome.observations, path)
            if masks is not NO_MASK:
                bad.append(rule.bad_rows(masks))
        if seat.mask_rule and outcome.info_masks is not None:
            masks, present = outcome.info_masks
            bad.append(seat.mask_rule.bad_rows(masks) & present)
        return np.flatnonzero(np.any(bad, axis=0)).tolist() if bad else []

    def _with_masks(self, turn: Turn, outcome: Outcome, row: int) -> Turn:
        if self._asked is not None:
            turn.mask = self._asked[row]
        if (
            outcome.info_masks is not None
            and np.broadcast_to(outcome.info_masks[1], self._size)[row]
        ):
            turn.info = {KEY: mask_row(outcome.info_masks[0], row)}
        return turn

    def _seat_of(self, row: int | None) -> Seat:
        seat = copy.copy(self._seat)
        seat.sub_env = row
        return seat

    def _step_of(self, row: int) -> int:
        return self._calls - int(self._born[row])


def _true_action_space(env: Any, advertised: Space) -> Space:
    """The real bounds beneath a ClipAction, around the batch or around sub-envs in this process."""
    for layer in layers(env):
        beneath = vars(layer).get("env")
        if type(layer).__name__ == "ClipAction" and layer.single_action_space == advertised:
            advertised = beneath.single_action_space
        sub_envs = vars(layer).get("envs")
        if sub_envs and isinstance(sub_envs[0], gym.Env) and sub_envs[0].action_space == advertised:
            advertised = true_action_space(sub_envs[0])
    return advertised


def _row(space: Space | None, batch: Any, row: int) -> Any:
    parts = None if space is None or batch is None else children(space)
    if parts is None:
        return None if batch is None else batch[row]
    values = {key: _row(child, batch[key], row) for key, child in parts}
    return values if isinstance(batch, Mapping) else tuple(values.values())


def _with_rows(space: Space, batch: Any, rows: dict[int, Any]) -> Any:
    """A copy of the batch with some rows replaced."""
    if not rows:
        return batch
    parts = children(space)
    if parts is not None:
        values = {
            key: _with_rows(child, batch[key], {row: value[key] for row, value in rows.items()})
            for key, child in parts
        }
        return {**batch, **values} if isinstance(batch, Mapping) else tuple(values.values())
    if isinstance(batch, tuple):
        return tuple(rows.get(row, value) for row, value in enumerate(batch))
    array = np.array(batch)
    for row, value in rows.items():
        array[row] = value
    same_kind = (array.dtype.kind == "f") == (np.dtype(space.dtype).kind == "f")
    return array if same_kind and array.dtype.kind != "O" else array.astype(space.dtype)
