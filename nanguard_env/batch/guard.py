"""The guard around a whole batch. It visits only the rows that its screen is in doubt of."""

import contextlib
import multiprocessing
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from ..core.guard import Guard, Limits
from ..errors import warn
from ..faults import (
    ABSENT,
    KEY,
    GenesisAlarm,
    Inspection,
    StandaloneCheck,
    Transition,
    info_mask,
    mask_row,
)
from ..options import Options
from ..recovery import AgentState, BatchReturns, FaultEvent, Response, Stats, messages, rules
from ..stack import innermost, outermost, reward_space, sub_env_method
from ..values import NONE, Packed, number_or_nan, pack
from ..values.tensors import on_host
from .endings import Ending, Endings
from .journal import BatchJournal
from .layouts import Layout
from .restarts import Restarts, by_indices, first_steps
from .result import BatchResult, Changes
from .rows import batch_of, row_of, with_rewards, with_rows
from .screen import NumpyScreen
from .sub_envs import SubEnvs
from .terms import Terms, with_terms


class BatchGuard(Guard):
    """`spaces` are those of one row's observation and action. Each faulty row is one fault."""

    def __init__(
        self,
        env: Any,
        options: Options,
        spaces: tuple[gym.Space, gym.Space],
        screen: NumpyScreen,
        layout: Layout,
        restarts: Restarts,
        limits: Limits,
        terms: Terms | None = None,
    ) -> None:
        self.size = size = outermost(env, "num_envs")
        if options.restart is not None:
            restarts = Restarts(now=by_indices(options.restart, screen))
        if restarts.is_possible:
            limits = limits._replace(restart=None)
        super().__init__(env, options, limits, size)
        self.screen, self.layout, self.endings = screen, layout, Endings(restarts, size)
        self._terms, self._returns = terms, BatchReturns(size)
        self._calls, self._began = 0, np.zeros(size, int)  # the call that began each row's episode
        self._sent = NONE  # the latest actions
        self._starting = 0  # episodes that have had no step yet
        self._is_restarting, self._is_idle, self._has_held = False, True, False
        self.use_spaces(*spaces)
        self._sub_envs = SubEnvs(env, options)
        self._scene = GenesisAlarm.find(innermost(env), size)
        self._new_journal = self._new_batch_journal
        self.record_to(options)

    # An adapter calls these four.

    def admit(self, actions: object) -> Any:
        """The actions for the env. A bad one raises."""
        self._calls += 1
        actions, self._sent = self.screen.admit(actions, self)
        self._is_idle = False
        return actions

    def call(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        """Call a method of the env. An exception is recorded, and raised again."""
        self._is_idle = False
        try:
            if self.trace.is_on or self.endings.waiting or self._scene:
                returned = self._watched_call(method, args, kwargs)
            else:
                returned = method(*args, **kwargs)
        except multiprocessing.TimeoutError:  # the caller's own limit on a wait for workers
            raise
        except Exception as error:
            self._conclude([self._crashed(self.check, Transition(self._calls), error)], None)
            raise
        self._is_idle = True
        return returned

    def reset(self, observations: Any, infos: Any, rows: list[int]) -> tuple[Any, Any]:
        """What to hand on of a call that has reset these rows."""
        if self._is_restarting:  # the user's function has called the guarded env
            return observations, infos
        return self.screen.reset((observations, infos), rows, self)

    def step(self, returned: Any) -> Any:
        """What to hand on of a step."""
        return self.screen.step(returned, self)

    # Its screen and its layout call these.

    def use_spaces(self, observation: gym.Space, action: gym.Space) -> None:
        """Make `check` for one row, and `whole` for all of them at once."""
        paid = reward_space(self.env)
        self.check = check = self._new_check(observation, action, paid)
        self.whole = StandaloneCheck(
            observation, action, self.options, self.size, paid=paid, scales=check.scales
        )
        self.ask_masks = check.masks.enabled and sub_env_method(self.env, "action_masks")
        self.last_good = NONE  # the observations that were handed on last
        self.screen.fit(self)
        if self._journal is not None:
            self._journal.begin(check.action_space, observation)

    def is_calm(self) -> bool:
        """Whether a step's values alone can show that it is healthy."""
        has_sounded = self._scene and self._scene.has_sounded()
        return not (self.endings.waiting or self._sub_envs.alarms or has_sounded)

    def asked_masks(self) -> object:
        """What each row's `action_masks()` returns, or ABSENT."""
        return list(on_host(self.call(self.ask_masks))) if self.ask_masks else ABSENT

    def inspect_actions(self, actions: object) -> tuple[object, Packed]:
        """The actions after `fill`, and a copy of them. A bad one raises."""
        actions = self.whole.action.fill(actions)
        sent = pack(actions)
        for row in self._bad_rows(self.whole.action, actions)[:1]:
            if self._journal is not None:
                self._journal.add(sent, NONE, NONE)
            action = row_of(self.check.action_space, actions, row)
            *_, refused = self.check.inspect_action(action, self._step_of(row), None, row)
            self._conclude(refused, None)
        return actions, sent

    def inspect_sent(self) -> None:
        """Look at the latest actions, which a screen has let through unjudged."""
        _, self._sent = self.inspect_actions(batch_of(self.check.acted, self._sent))

    def accept(self, fresh: list[int], observed: Packed, rewards: np.ndarray) -> int:
        """Note a step that a screen has passed by itself. Returns how many steps are kept."""
        self._count_step(fresh)
        self._accept_rewards(rewards)
        self._move_on(fresh, observed)
        if self._journal is None:
            return 1
        return self._journal.add(self._sent, observed, pack(rewards))

    def check_reset(self, result: BatchResult) -> None:
        """Check the rows that were reset, and repair the result."""
        self._sent = NONE
        if self.last_good is not NONE and len(set(result.fresh)) < self.size:
            self._repair_other_rows(result)
        self._sub_envs.find_alarms(result.fresh)
        self.endings.forget(result.fresh)
        others, self.endings.waiting = self.endings.waiting, {}  # they wait for their next step
        self._check(result)
        self.endings.waiting |= others

    def check_step(self, result: BatchResult) -> None:
        """Check a step, and repair the result."""
        self._count_step(result.fresh)
        self._check(result)
        if self._sub_envs.alarms:
            self._sub_envs.find_alarms(result.fresh)

    # The way of every call.

    def _watched_call(self, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        listening = self._scene.listening() if self._scene else contextlib.nullcontext()
        with listening, self.endings.timing_out():
            if self.trace.is_on:
                return self.trace.call(self._calls, method, *args, **kwargs)
            return method(*args, **kwargs)

    def _read_alarms(self) -> dict[int, str]:
        if self._scene:
            return self._scene.read()
        return self._sub_envs.read_alarms() if self._sub_envs.alarms else {}

    def _check(self, result: BatchResult) -> None:
        asked = self.asked_masks() if self.ask_masks else ABSENT
        observed, paid, suspects = self.screen.look(result, asked)
        alarms = self._read_alarms()
        if journal := self._journal:
            raw = observed or pack(result.observations)
            if paid is NONE and len(result.fresh) < self.size:  # which is no step for the others
                journal.amend(raw)
            else:
                journal.add(self._sent, raw, paid or pack(result.rewards))
        if observed is None or paid is None or suspects or alarms or self.endings.waiting:
            self._recover(result, {*suspects, *alarms}, asked, alarms)
            observed = pack(result.observations)
        elif result.rewards is not None:
            self._accept_rewards(result.rewards)
        self._move_on(result.fresh, observed)
        if self.check.clip.plan:
            result.clip(self.check.clip)

    def _accept_rewards(self, rewards: Any) -> None:
        if self.whole.objectives is not None and self.whole.has_vectors(rewards):
            self._returns.accept_objectives(np.asarray(rewards, float))
        else:
            self._returns.accept(rewards)
        self._states.clear()

    def _count_step(self, fresh: list[int]) -> None:
        resting = len(fresh) if self.layout.mode == "NextStep" else 0  # those are only reset
        self._steps += self.size - resting
        self._episodes, self._starting = self._episodes + self._starting, 0

    def _move_on(self, fresh: list[int], observed: Packed) -> None:
        self.last_good = observed
        if fresh:
            self._starting += len(fresh)
            rows: Any = fresh[0] if len(fresh) == 1 else np.array(fresh)  # the first is quicker
            self._began[rows] = self._calls
            self._returns.begin_episode(rows)
            for row in fresh if self._states else ():
                self._states.pop(row, None)
        if self._calls % 1000 == 1 and 0 < self._endless_at <= self._calls - self._began.min():
            self._warn_of_endless_episode()

    # The way of a call that the screen is in doubt of.

    def _recover(
        self, result: BatchResult, suspects: set[int], asked: object, alarms: dict[int, str]
    ) -> None:
        space, raw, changes = self.check.observed, result.observations, Changes()
        result.changes = changes
        self.endings.review(has_ended=self._episodes + self._starting > self.size)
        due = self.endings.take_due(result, self.layout.mode)
        rows = self._doubtful_rows(result, suspects | {*self.endings.waiting}) - {*due}
        found = list(map(self.check.inspect, self._transitions(result, rows, asked, alarms)))
        if result.rewards is not None:
            self._single_out(rows, found, result.rewards)
        self._repair_rows(result, found, changes)
        if cause := self.endings.stranded():
            self.limits = self.limits._replace(restart=messages.TIME_OUT_IGNORED)
            self._tell([cause], rules.stop(messages.TIME_OUT_IGNORED), {cause.raw.owner})
        due += self.endings.end(result, changes, self.layout.mode, space)
        if self.endings.is_holding and 0 < len(self.endings.waiting) < self.size:
            self._warn_of_holding()
        if started := self._start_again(due, changes):
            result.observations = with_rows(space, result.observations, started)
            if self._journal is not None:
                self._journal.amend(pack(with_rows(space, raw, started)))

    def _warn_of_holding(self) -> None:
        is_heard = self._listeners and self._retries_resets  # not silenced, and not under `check`
        if is_heard and not self._has_held:
            self._has_held = True
            warn(messages.HELD.format(row=min(self.endings.waiting)))

    def _doubtful_rows(self, result: BatchResult, suspects: set[int]) -> set[int]:
        """The suspects, and all other rows with a bad value."""
        rows = suspects | {*self._bad_rows(self.whole.observation, result.observations)}
        if result.rewards is None:
            return rows & {*result.fresh}
        whole = self.whole
        check = whole.objectives if whole.has_vectors(result.rewards) else whole.reward
        return rows | {*self._bad_rows(check, result.rewards)}

    def _transitions(
        self, result: BatchResult, rows: set[int], asked: object, alarms: dict[int, str]
    ) -> Iterator[Transition]:
        """Each row's step or reset; or both, if it ended and was reset in the same call."""
        actions = batch_of(self.check.acted, self._sent) if rows else None
        fresh = set(result.fresh)
        for row in sorted(rows):
            observation = row_of(self.check.observed, result.observations, row)
            reward = ABSENT if result.rewards is None else result.rewards[row]
            info = {KEY: mask_row(result.info_masks, row)}
            one = Transition(0, observation, reward, info=info, sub_env=row)
            one = one._replace(mask=mask_row(asked, row), alarm=alarms.get(row, ""))
            if row in result.finals or row not in fresh:
                yield one._replace(
                    step=self._step_of(row),
                    observation=result.finals.get(row, observation),
                    terminated=np.ravel(result.terminated)[row],
                    truncated=np.ravel(result.truncated)[row],
                    action=pack(row_of(self.check.action_space, actions, row)),
                )
                one = one._replace(reward=ABSENT, alarm="")
            if row in fresh:
                yield one

    def _single_out(self, rows: set[int], found: list[Inspection], rewards: object) -> None:
        """Count the step's healthy rewards, and give these rows a state. The rest need none."""
        paying = {one.raw.sub_env or 0: one for one in found if one.raw.reward is not ABSENT}
        unpaid = {row: 0.0 for row, one in paying.items() if one.faults or one.reward is None}
        if self.whole.has_vectors(rewards):
            self._returns.accept_objectives(np.asarray(with_rewards(rewards, unpaid), float))
        else:
            paid = {row: one.reward for row, one in paying.items()}
            self._returns.accept(with_rewards(rewards, paid | unpaid))
        bad_steps = {row: self._states[row].bad_steps for row in rows}
        earlier = batch_of(self.check.observed, self.last_good) if rows else None
        self._states.clear()
        worst = self._returns.worst()
        for row in rows:
            state = self._states[row] = AgentState(*worst)
            state.bad_steps = bad_steps[row]
            if earlier is not None:
                state.last_good = pack(row_of(self.check.observed, earlier, row))

    def _repair_rows(self, result: BatchResult, found: list[Inspection], changes: Changes) -> None:
        observations: dict[int, object] = {}
        rewards: dict[int, object] = {}
        is_vector = self.whole.has_vectors(result.rewards)
        for inspection in found:
            raw = inspection.raw
            row, is_first = raw.sub_env or 0, raw.step == 0
            one, response = self._settle(inspection, changes)
            if one.observation is not raw.observation:
                into = observations if is_first or row not in result.finals else result.finals
                into[row] = one.observation
            earns_penalty = not is_first or inspection.reward is None  # a reset is no agent's doing
            if one.reward is not raw.reward and earns_penalty:
                rewards[row] = one.reward if is_vector else number_or_nan(one.reward)
            if not is_first and row in result.unsure:
                result.set_flags([row], one.terminated, one.truncated)
            if response == "retried" or (response == "cut" and not raw.ended):
                self.endings.waiting[row] = Ending(inspection, one.note)
        result.observations = with_rows(self.check.observed, result.observations, observations)
        result.rewards = with_rewards(result.rewards, rewards)

    def _settle(self, found: Inspection, changes: Changes) -> tuple[Transition, Response | None]:
        """Decide on one row's step or reset, and repair it."""
        row, resets_left, endings = found.raw.sub_env or 0, None, self.endings
        failed = endings.bad_resets.get(row, 0)
        if found.raw.step == 0:
            self._states[row].begin_episode()
            endings.forget([row])
            if not self.limits.restart and any(one.field != "reward" for one in found.faults):
                resets_left = rules.RESET_ATTEMPTS - 1 - failed
        if row in endings.waiting:  # whatever it shows, its episode is over and earns nothing
            one, response = self._mend(found)._replace(note=endings.waiting[row].note), None
        else:
            (one,), response = self._conclude([self._with_terms(found)], None, resets_left)
        if response == "retried":
            endings.bad_resets[row] = failed + 1
        if one.note and self.options.annotate_info:
            changes.notes.setdefault(row, self._for_info(one.note))
        if (mask := info_mask(one.info)) is not info_mask(found.raw.info):
            changes.masks[row] = mask
        return one, response

    def _start_again(self, rows: list[int], changes: Changes) -> dict[int, object]:
        """Reset these rows until that is clean. Returns their first observations."""
        started, rows = {}, sorted(rows)
        while rows and (reset := self.endings.restarts.now):
            self._is_restarting = True
            try:
                returned = self.call(reset, rows)
            finally:
                self._is_restarting = False
            firsts = first_steps(self.check.observed, returned, rows, self.size)
            self._sub_envs.find_alarms(rows)
            asked, alarms, again = self.asked_masks(), self._read_alarms(), []
            for row, (observation, info) in zip(rows, firsts, strict=True):
                first = Transition(0, observation, info=info, sub_env=row)
                first = first._replace(mask=mask_row(asked, row), alarm=alarms.get(row, ""))
                one, response = self._settle(self.check.inspect(first), changes)
                started[row], changes.infos[row] = one.observation, info or {}
                if (mask := info_mask(one.info)) is not ABSENT:
                    changes.masks[row] = mask
                if response == "retried":
                    again.append(row)
            rows = rows if again and self.endings.is_holding else again
        return started

    def _repair_other_rows(self, result: BatchResult) -> None:
        """A bad row that was not reset shows again what was handed on for it."""
        space, fresh = self.check.observed, set(result.fresh)
        earlier = batch_of(space, self.last_good)
        bad = self._bad_rows(self.whole.observation, result.observations)
        stale = {row: row_of(space, earlier, row) for row in bad if row not in fresh}
        for row in stale:
            if not (state := self._states[row]).bad_steps:  # so no step has shown this fault
                shown = row_of(space, result.observations, row)
                found = self.check.inspect(Transition(self._step_of(row), shown, sub_env=row))
                if found.faults:
                    state.last_good = pack(stale[row])
                    self._conclude([self._with_terms(found)], None)
        result.observations = with_rows(space, result.observations, stale)

    def _bad_rows(self, check: Any, batch: object) -> list[int]:
        if (bad := check.bad_rows(batch)) is not None:
            return np.flatnonzero(bad).tolist()
        # No row can be told from another, so none can be bridged.
        self._states[None].bad_steps = rules.MAX_BRIDGED + self._frames
        self._conclude([self.check.blame(Transition(self._calls), check.faults(batch))], None)
        return []

    def _step_of(self, row: int) -> int:
        return self._calls - int(self._began[row])

    def _with_terms(self, found: Inspection) -> Inspection:
        return with_terms(found, self._terms) if self._terms else found

    # Where it differs from the guard of one env.

    def action_spaces(self) -> list[gym.Space]:
        return [self.check.acted]

    def _new_batch_journal(self, max_mb: float) -> BatchJournal:
        check = self.check
        return BatchJournal(check.action_space, check.observed, str(self.limits.replay), max_mb)

    def _stats_beneath(self) -> list[Stats]:
        return self._sub_envs.stats(self._is_idle)

    def _cannot_restart(self, found: Inspection) -> str | None:
        return messages.WHOLE_BATCH if found.raw.sub_env is None else self.limits.restart

    def _tell(
        self, faulty: list[Inspection], decision: rules.Decision, lasting: set[Hashable]
    ) -> FaultEvent:
        must_restart = decision.response in ("cut", "retried") and not faulty[0].raw.ended
        if must_restart and self.endings.is_holding:
            decision = decision._replace(explanation=messages.WAITS)
        return super()._tell(faulty, decision, lasting)

    def _worst_so_far(self) -> tuple[float, float]:
        return self._returns.worst()[:2]
