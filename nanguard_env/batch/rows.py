"""The careful look at a batch: finding its bad rows, and repairing or restarting each."""

import dataclasses
import multiprocessing
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

from ..core.guard import Guard, Limits
from ..faults import (
    ABSENT,
    KEY,
    Fault,
    Inspection,
    MujocoAlarm,
    StandaloneCheck,
    Transition,
    info_mask,
    mask_row,
)
from ..options import Options
from ..recovery import AgentState, BatchReturns, Response, messages, rules
from ..spaces import batch_of, row_of, unpack_as, walk, with_rewards, with_rows
from ..stack import local_sub_envs, outermost, reward_space, sub_env_method
from ..values import NONE, number_or_nan, on_host, pack
from .journal import BatchJournal
from .restarts import Restarts, first_steps
from .result import BatchResult, Changes

_TIME_OUT_STEPS = 2


@dataclasses.dataclass
class _Ending:
    """A row whose restart is decided, and is still to come."""

    cause: Inspection
    note: dict[str, str] | None
    waited: int = 0


class RowGuard(Guard):
    """Its spaces are those of one sub-env. Each faulty row counts as a fault of its own."""

    def __init__(self, env: Any, options: Options, limits: Limits, restarts: Restarts) -> None:
        self.size = size = outermost(env, "num_envs")
        if options.restart is not None:
            restarts = Restarts(restarts.mode, self._restart_by_option)
        limits = limits._replace(restart=None) if restarts.is_possible else limits
        super().__init__(env, options, limits, size)
        self.restarts = restarts
        self.terms: dict[str, list[str]] = {}  # by field, the env's name for each element
        self._sub_envs = local_sub_envs(env)
        self._alarms: dict[int, MujocoAlarm] = {}
        self._calls, self._born = 0, np.zeros(size, int)  # the call that began each row's episode
        self._returns, self._worst = BatchReturns(size), (0.0, 0.0)
        self._ending: dict[int, _Ending] = {}
        self._bad_resets: dict[int, int] = {}
        self._is_restarting, self._is_idle = False, True
        self._sent, self._last_good = NONE, NONE

    def _set_spaces(self, observation: gym.Space, action: gym.Space) -> None:
        paid, self._space, self._last_good = reward_space(self.env), observation, NONE
        self.check = self._new_check(observation, action, paid)
        self._whole = StandaloneCheck(
            observation, action, self.options, self.size, paid=paid, scales=self.check.scales
        )
        self._ask_masks = self.check.masks.enabled and sub_env_method(self.env, "action_masks")
        if self._journal is not None:
            self._journal.begin(self.check.action_space, observation)

    def _new_batch_journal(self, max_mb: float) -> BatchJournal:
        return BatchJournal(self.check.action_space, self._space, str(self.limits.replay), max_mb)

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

    def to_device(self, array: np.ndarray) -> Any:
        """The array in the batch's library, and on its device."""
        return array

    def indices(self, rows: list[int]) -> Any:
        """The rows, as the batch takes them."""
        return self.to_device(np.array(rows, np.int64))

    def _restart_by_option(self, rows: list[int]) -> object:
        return self.options.restart(self.indices(rows))  # type: ignore[misc]

    def _recover(
        self, result: BatchResult, suspects: list[int], asked: object, alarms: dict[int, str]
    ) -> None:
        raw, changes = result.observations, Changes()
        result.changes, result.observations = changes, self._whole.observation.fill(raw)
        due = self._take_due(result)
        found = self._inspect(result, {*suspects, *self._ending}, due, asked, alarms)
        seen: dict[int, object] = {}
        paid: dict[int, object] = {}
        is_vector = self._pays_vectors(result.rewards)
        for inspection in found:
            row, is_first = inspection.raw.sub_env or 0, inspection.raw.step == 0
            one, response = self._settle(inspection, changes)
            if one.observation is not inspection.raw.observation:
                into = seen if is_first or row not in result.finals else result.finals
                into[row] = one.observation
            earns_penalty = not is_first or inspection.reward is None  # a reset is no agent's doing
            if one.reward is not inspection.raw.reward and earns_penalty:
                paid[row] = one.reward if is_vector else number_or_nan(one.reward)
            if not is_first and row in result.unsure:
                result.set_flags([row], one.terminated, one.truncated)
            if response == "retried" or (response == "cut" and not inspection.raw.ended):
                self._ending[row] = _Ending(inspection, one.note)
        result.observations = with_rows(self._space, result.observations, seen)
        result.rewards = with_rewards(result.rewards, paid)
        if started := self._start_again(due + self._end_episodes(result, changes), changes):
            result.observations = with_rows(self._space, result.observations, started)
            if self._journal is not None:
                self._journal.amend(pack(with_rows(self._space, raw, started)))

    def _inspect(
        self, result: BatchResult, rows: set[int], due: list[int], asked: object, alarms: dict
    ) -> list[Inspection]:
        """Look at these rows, and at all others with a bad value."""
        rows.update(self._bad_rows("observation", result.observations))
        if result.rewards is None:
            rows &= set(result.fresh)
        else:
            field = "objectives" if self._pays_vectors(result.rewards) else "reward"
            result.rewards = getattr(self._whole, field).fill(result.rewards)
            rows.update(self._bad_rows(field, result.rewards))
        rows -= set(due)
        found = list(map(self.check.inspect, self._transitions(result, rows, asked, alarms)))
        if result.rewards is not None:
            self._single_out(rows, found, result.rewards)
        return found

    def _settle(self, found: Inspection, changes: Changes) -> tuple[Transition, Response | None]:
        """Decide on one row's step or reset, and repair it."""
        row, resets_left = found.raw.sub_env or 0, None
        if found.raw.step == 0:
            self._states[row].begin_episode()
            self._ending.pop(row, None)
            failed = self._bad_resets.pop(row, 0)
            if not self.limits.restart and any(one.field != "reward" for one in found.faults):
                resets_left = rules.RESET_ATTEMPTS - 1 - failed
        if row in self._ending:  # it still shows the fault that it was cut for
            one = self._mend(found) if found.faults else found.filled
            one, response = one._replace(note=self._ending[row].note), None
        else:
            (one,), response = self._conclude([self._with_terms(found)], None, resets_left)
        if response == "retried":
            self._bad_resets[row] = failed + 1
        if one.note and self.options.annotate_info:
            changes.notes.setdefault(row, self._for_info(one.note))
        if (mask := info_mask(one.info)) is not info_mask(found.raw.info):
            changes.masks[row] = mask
        return one, response

    def _end_episodes(self, result: BatchResult, changes: Changes) -> list[int]:
        """See to the rows that are cut, or had a bad reset. Returns those to reset at once."""
        ways, ending = self.restarts, self._ending
        if overdue := [one for one in ending.values() if one.waited >= _TIME_OUT_STEPS]:
            self._give_up_on_time_outs(overdue[0].cause)
        now = [row for row, one in ending.items() if ways.now and one.cause.raw.step == 0]
        rows = sorted(ending.keys() - now)
        if ways.time_out:
            if new := [row for row in rows if not ending[row].waited]:
                ways.time_out(new)
            for row in rows:
                ending[row].waited += 1
            return now
        changes.cut = rows
        result.set_flags(rows, False, True)
        if ways.mode == "SameStep":
            for row in rows:  # a copy, since the reset may write to the same buffer
                last = pack(row_of(self._space, result.observations, row))
                result.finals[row] = unpack_as(self._space, last)
            result.fresh = result.fresh + rows
            return now + rows
        if ways.mode == "NextStep" and ways.at_next_step:
            ways.at_next_step(rows)
        if ways.mode == "Disabled" or ways.at_next_step:
            for row in rows:
                del ending[row]
        return now

    def _take_due(self, result: BatchResult) -> list[int]:
        """The rows that were cut a step ago, and that the batch has stepped, not reset."""
        if self.restarts.mode != "NextStep" or result.rewards is None:
            return []
        due, self._ending = list(self._ending), {}
        result.rewards = with_rewards(result.rewards, dict.fromkeys(due, 0))
        result.set_flags(due, False, False)
        return due

    def _give_up_on_time_outs(self, cause: Inspection) -> None:
        self.restarts.time_out = None
        if not self.restarts.is_possible:
            self._ending.clear()
            self.limits = self.limits._replace(restart=messages.TIME_OUT_IGNORED)
            self._tell([cause], rules.stop(messages.TIME_OUT_IGNORED), {cause.raw.owner})

    def _start_again(self, rows: list[int], changes: Changes) -> dict[int, object]:
        """Reset these rows until that is clean. Returns their first observations."""
        started, rows = {}, sorted(rows)
        while rows and self.restarts.now:
            self._is_restarting = True
            try:
                returned = self.call(self.restarts.now, rows)
            finally:
                self._is_restarting = False
            firsts = first_steps(self._space, returned, rows, self.size)
            asked, again = self.asked_masks(), []
            self._find_alarms(rows)
            for row, (seen, info) in zip(rows, firsts, strict=True):
                alarm = self._alarms[row].read() if row in self._alarms else ""
                first = Transition(0, seen, info=info, mask=mask_row(asked, row), alarm=alarm)
                one, response = self._settle(
                    self.check.inspect(first._replace(sub_env=row)), changes
                )
                started[row], changes.infos[row] = one.observation, info or {}
                if (mask := info_mask(one.info)) is not ABSENT:
                    changes.masks[row] = mask
                again += [row] * (response == "retried")
            rows = again
        return started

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
        held = batch_of(self._space, self._last_good) if rows else None
        worst = self._returns.worst()
        self._worst = worst[:2]
        self._states.clear()
        for row in rows:
            state = self._states[row] = AgentState(*worst)
            state.last_good = None if held is None else pack(row_of(self._space, held, row))
            state.bad_steps = bad_steps[row]

    def _transitions(
        self, result: BatchResult, rows: set[int], asked: object, alarms: dict[int, str]
    ) -> Iterator[Transition]:
        """Each row's step or reset; or both, if it ended and was reset in the same call."""
        actions = batch_of(self.check.acted, self._sent) if rows else None
        fresh = set(result.fresh)
        for row in sorted(rows):
            seen = row_of(self._space, result.observations, row)
            reward = ABSENT if result.rewards is None else result.rewards[row]
            info = {KEY: mask_row(result.info_masks, row)}
            one = Transition(0, seen, reward, info=info, mask=mask_row(asked, row), sub_env=row)
            one = one._replace(alarm=alarms.get(row, ""))
            if row in result.finals or row not in fresh:
                yield one._replace(
                    step=self._step_of(row),
                    observation=result.finals.get(row, one.observation),
                    terminated=np.ravel(result.terminated)[row],
                    truncated=np.ravel(result.truncated)[row],
                    action=pack(row_of(self.check.action_space, actions, row)),
                )
                one = one._replace(reward=ABSENT, alarm="")
            if row in fresh:
                yield one

    def _with_terms(self, found: Inspection) -> Inspection:
        def named(fault: Fault) -> Fault:
            terms = self.terms.get(fault.field, ())
            shapes = (one.space.shape for one in fields if one.name == fault.field)
            if not (terms and fault.index and (next(shapes) or ())[-1:] == (len(terms),)):
                return fault  # a wrapper may have changed the field
            return dataclasses.replace(fault, term=terms[fault.index[-1]])

        fields = list(walk(self._space, "observation")) if self.terms else []
        faults, outliers = (list(map(named, some)) for some in (found.faults, found.outliers))
        return found._replace(faults=faults, outliers=outliers)

    def _pays_vectors(self, rewards: Any) -> bool:
        vectors = self._whole.objectives
        return bool(vectors and vectors.fits(rewards) and np.ndim(rewards) > 1)

    def asked_masks(self) -> object:
        """What each row's `action_masks()` returns, or ABSENT."""
        return list(on_host(self.call(self._ask_masks))) if self._ask_masks else ABSENT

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

    def _cannot_restart(self, found: Inspection) -> str | None:
        return messages.WHOLE_BATCH if found.raw.sub_env is None else self.limits.restart

    def _worst_so_far(self) -> tuple[float, float]:
        return self._worst
