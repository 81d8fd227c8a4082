"""What every kind of guard shares: the way of a fault from its inspection to its repair."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..capture import Journal, Recipe, Recorder
from ..errors import NanGuardError, warn
from ..faults import (
    ABSENT,
    Fault,
    Inspection,
    Scales,
    StandaloneCheck,
    StepCheck,
    Transition,
    has_blown_up,
)
from ..known_wrappers import KEEP_STATISTICS
from ..options import Options
from ..origin.live import LiveTrace
from ..recovery import AgentState, FaultEvent, Listener, News, Response, messages, rules, summary
from ..recovery.counts import Budget, Stats, count, total
from ..recovery.shapes import KnownShapes
from ..recovery.streaks import OutlierStreaks
from ..spaces import unchosen_huge_fields
from ..stack import guard_on, has_time_limit, is_env, layers, stacked_frames
from ..values import NONE, Packed, pack, unpack
from .evaluation import review_evaluation
from .listeners import OweSummary, Teller, raise_if_decided
from .own_types import OwnTypes
from .relabelling import bad_rewards, inspect_relabelled

Review = Callable[[list[Inspection], Fault | None], None]
"""Takes the faulty inspections of a call, and the fault of a field that has never fitted."""


class Limits(NamedTuple):
    """What an adapter's kind of env cannot do. Each is the reason, with the way out."""

    restart: str | None = None  # one episode, to cut it or to try its reset again
    replay: str | None = None
    alarm: str | None = None  # hear MuJoCo's


class Guard:
    """Owns the options, counts, budget, journal and listeners of one guarded env.

    A subclass screens its kind of result cheaply. What fails the screen it splits into
    transitions, which it has inspected, and hands to `_conclude`.
    """

    def __init__(self, env: object, options: Options, limits: Limits, size: int = 1) -> None:
        self.env, self.options, self.limits = env, options, limits
        self.action_layers: list[str] | None = None
        self.composed_with: Options | None = None
        self._new_journal: Callable[[float], object] = functools.partial(Journal, env)
        self._journal: Any = None
        self._recipe: Recipe | None = None
        self._recorder: Recorder | None = None
        self._review: Review | None = None
        self._retries_resets, self._warned_of_bounds = True, False
        self._counts = total([])
        self._owing, self._teller = OweSummary(self._counts), Teller()
        self._listeners: list[Listener] = [self._owing, self._teller, raise_if_decided]
        self._outbox: list[News] = []
        self.trace = LiveTrace(env, options.trace)
        self.trace.join()
        self._states: dict[Hashable, AgentState] = defaultdict(AgentState)  # by agent or sub-env
        self._budget = None if options.fault_budget is None else Budget(options.fault_budget, size)
        self._relabel_budget, self._relabellings = self._budget and Budget(self._budget.share, 1), 0
        self._streaks, self._shapes = OutlierStreaks(), KnownShapes()
        self.own_types = OwnTypes(env)
        self._steps = self._episodes = self._resets = 0  # less those of `_step`
        self._step = 0  # of the episode, where the env has one at a time
        self._frames = stacked_frames(env)
        self._endless_at = -1 if has_time_limit(env) else rules.ENDLESS_STEPS
        for name in (type(layer).__name__ for layer in layers(env)):
            if name in KEEP_STATISTICS:
                warn(messages.BELONGS_ABOVE.format(wrapper=name))
        if limits.alarm:
            warn(limits.alarm)

    @property  # a cached_property would slow every other attribute
    def recipe(self) -> Recipe:
        """What incidents say about the env."""
        self._recipe = self._recipe or Recipe(self.env, self.action_layers)
        return self._recipe

    @property
    def fault_count(self) -> int:
        return self._counts["faults"]

    def stats(self) -> Stats:
        """The counts. They take in the faults of any guard beneath, which this one never sees."""
        counts = total([self._counts, *self._stats_beneath()])
        return counts | {"steps": self._steps + self._step, "episodes": self._episode}

    def close(self) -> None:
        """Call this before the env is closed. It tells the summary, if it has faults to add."""
        self.stats()  # the last chance to ask any guards in workers
        self.trace.close()
        if self._owing.take_turn() and self.leave_summary():
            summary.tell(self._counts)

    def leave_summary(self) -> bool:
        """Leave the faults so far to another's summary. Returns whether any were untold."""
        return summary.forget(self._counts)

    def summary_notes(self) -> Stats:
        """What a summary says of this guard besides its counts."""
        return {key: self._counts[key] for key in ("places", "listing") if key in self._counts}

    def leave_telling(self, outlet: Callable[[News], object] | None) -> None:
        """Leave its warnings to this outlet, and its summary to another's. None ends that."""
        self.leave_summary()
        self._teller.outlet, self._owing.is_on = outlet, outlet is None

    def take_news(self, stays_quiet: bool) -> list[News]:
        """For a guard in a worker: the warnings that it has kept since it was last asked."""
        news, self._outbox = self._outbox, []
        self.leave_telling(self._outbox.append if stays_quiet else None)
        return news

    def note_composition(self, options: Options) -> None:
        """Keep the options that `guard` was given. A CheckFinite has only some of them."""
        self.composed_with = options

    def keep_journal(self, max_mb: float) -> Any:
        """Start a journal of the env's calls, and return it."""
        self._journal = self._new_journal(max_mb)
        return self._journal

    def record_to(self, options: Options) -> None:
        """Write incidents to the folder that these options name, if they name one."""
        if options.record_dir is not None:
            journal = self.keep_journal(options.max_history_mb)
            self._recorder = Recorder(options, self.recipe, journal)
            if isinstance(journal, Journal):
                self.trace.birth = journal.was_bad_at_birth

    def listen(self, listener: Listener) -> None:
        """Tell the listener of each fault, once it is recorded, and before any warning or error."""
        self._listeners.insert(0, listener)

    def listen_alone(self, listener: Listener) -> None:
        """Leave all to this listener. Nothing then warns or raises, and no reset is tried again."""
        self._listeners, self._retries_resets = [listener], False
        self.trace.stand_alone()

    def silence(self) -> None:
        """From now on it only repairs."""
        self._listeners, self._recorder = [], None
        self.trace.stand_alone()

    def stand_in_place(self, review: Review) -> None:
        """For a guard that no script has asked for. `review` sees each fault first, and may raise.

        It sees neither a time limit nor a score, since all wrappers are above it.
        """
        self._review, self._endless_at = review, -1

    def review_reset(self, info: Any) -> Any:
        """See that no model is scored in other units. Hand on the info that this returns."""
        return info if self._review else review_evaluation(info)

    def action_spaces(self) -> list[gym.Space]:
        """Those that it presents, one for each agent."""
        raise NotImplementedError

    def traced(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """A method of the env, under the trace if there is one."""
        if not self.trace.is_on:
            return method
        return functools.partial(self.trace.call, self._clock(), method)

    def unpack_action(self, action: Packed) -> Any:
        """A recorded action, as this guard's `step` takes it."""
        return unpack(action)

    def relabelled(self, check: StepCheck, rewards: Any, goals: tuple[Any, ...]) -> Any:
        """What to hand on of a goal env's `compute_reward`, for its achieved and desired goals."""
        self._relabellings += 1
        rewards, found = inspect_relabelled(check, rewards, goals)
        if found is None:
            return rewards
        if self._review is not None:
            self._review([found], None)
        decision = rules.Decision("bridged", f"{messages.RELABELLED} {messages.PENALISED}")
        if self.options.on_fault == "raise":
            decision = rules.stop(messages.RELABELLED)
        elif (budget := self._relabel_budget) and budget.spend_episode(self._relabellings):
            decision = rules.stop(f"{messages.TOO_OFTEN} {messages.RELABELLED}")
        self._tell([found], decision, set())
        chosen = self.options.fault_reward
        penalty = self._worst_so_far()[0] if chosen == "auto" else chosen
        return np.where(bad_rewards(check, rewards), penalty, rewards)[()]

    def _new_check(
        self, observed: gym.Space, acted: gym.Space, paid: gym.spaces.Box | None = None
    ) -> StandaloneCheck:
        options = self.options
        check = StandaloneCheck(observed, acted, options, paid=paid)
        huge = options.normalize_actions and unchosen_huge_fields(acted, options.action_bounds)
        if (huge or check.invented_bounds) and not self._warned_of_bounds:
            self._warned_of_bounds = True
            if check.invented_bounds:
                warn(messages.INVENTED_BOUNDS.format(limits=check.invented_bounds))
            if huge:
                warn(messages.HUGE_BOUNDS.format(fields=huge))
        return check

    def _stats_beneath(self) -> list[Stats]:
        return [inner.stats()] if (inner := wrapping_guard(self.env)) else []

    def _clock(self) -> int:
        return self._steps + self._step + self._resets

    @property
    def _episode(self) -> int:
        return self._episodes + (self._step > 0)

    def _reset(
        self,
        attempt: Callable[[int | None], list[Inspection]],
        seed: int | None,
        options: object,
        keywords: dict[str, object],
    ) -> list[Transition]:
        """Begin an episode. `attempt(seed)` resets the env, and is repeated until that is clean."""
        self._steps, self._episodes, self._step = self._steps + self._step, self._episode, 0
        notes: dict[Hashable, Any] = {}
        for resets_left in reversed(range(rules.RESET_ATTEMPTS)):
            for state in self._states.values():
                state.begin_episode()
            if self._journal is not None:
                self._journal.before_reset(seed, options)
                self._journal.keep_keywords(keywords)
            self._resets += 1
            inspections = attempt(seed)
            transitions, response = self._conclude(inspections, NONE, resets_left)
            if response is None or not self._retries_resets:
                break
            for found, transition in zip(inspections, transitions, strict=True):
                if found.faults:
                    notes.setdefault(transition.agent, transition.note)
            seed = None  # the same seed would give the same fault
        if not notes:
            return transitions
        return [self._noted(t, notes[t.agent]) if t.agent in notes else t for t in transitions]

    def _crashed(self, check: StepCheck, whose: Transition, error: Exception) -> Inspection:
        """The inspection of a call in which the env raised."""
        if isinstance(error, NanGuardError | gym.error.ResetNeeded):  # neither is the env's fault
            raise error
        reward = None if whose.step else ABSENT
        return check.inspect(whose._replace(observation=None, reward=reward, error=error))

    def _conclude(
        self, inspections: list[Inspection], sent: Packed | None, resets_left: int | None = None
    ) -> tuple[list[Transition], Response | None]:
        """Decide on one call, tell the listeners, and repair it. Health has no response.

        With the actions that were `sent`, the call goes into the journal first.
        """
        if sent is not None and self._journal is not None:
            self._journal.add_inspected(sent, inspections)
        faulty, spiking = [], []
        misread = self._shapes.misread(inspections)
        for found in inspections:
            state = self._states[found.raw.owner]
            if found.faults:
                faulty.append((found, state))
            elif found.outliers:  # which must become neither a value to hold nor a penalty
                spiking.append(found)
                state.accept(None, 0.0)
            else:
                seen = None if found.raw.observation is ABSENT else found.observation
                state.accept(seen, found.reward or 0.0)
                self.own_types.see(found.raw)
                state.accept_objectives(found.objectives)
        if self._review is not None and (faulty or spiking):
            self._review([found for found, _ in faulty] or spiking, misread)
        if spiking:
            lasting = {found.raw.owner for found in spiking if self._streaks.goes_on(found)}
            told = [found._replace(faults=list(found.outliers)) for found in spiking]
            self._tell(told, rules.HAND_ON, lasting)
        if not faulty:
            return [found.filled for found in inspections], None
        cannot_restart = self._cannot_restart(faulty[0][0])
        decision = rules.decide(faulty, self.options, cannot_restart, resets_left, self._frames)
        if misread and decision.response != "raised":
            decision = rules.stop(messages.never_fitted(misread))
        if decision.response != "bridged" or not rules.is_echo(faulty, self._frames):
            decision = self._within_budget(decision, faulty[0][0].check.scales)
        is_retry = resets_left is not None and resets_left < rules.RESET_ATTEMPTS - 1
        lasting = {found.raw.owner for found, _ in faulty if self._lasts(found) or is_retry}
        event = self._tell([found for found, _ in faulty], decision, lasting)
        repaired = [self._repair(one, event) if one.faults else one.filled for one in inspections]
        return repaired, event.decision.response

    def _tell(
        self, faulty: list[Inspection], decision: rules.Decision, lasting: set[Hashable]
    ) -> FaultEvent:
        episode = self._episode + (faulty[0].raw.step == 0)
        steps, has_tensors = self._steps + self._step, self.own_types.has_sent_tensors
        event = FaultEvent(faulty, decision, episode, steps, lasting, has_tensors)
        event = event._replace(bugs=self.trace.hear(event))
        if self._recorder is not None:
            event = self._recorder.record(event)
        count(self._counts, event)
        for listener in self._listeners:
            listener(event)
        return event

    def _lasts(self, found: Inspection) -> bool:
        """Whether this faulty transition follows another of the same agent or sub-env."""
        return self._states[found.raw.owner].bad_steps > 0

    def _cannot_restart(self, found: Inspection) -> str | None:
        return self.limits.restart

    def _worst_so_far(self) -> tuple[float, float]:
        """The lowest healthy reward, and running return."""
        states = self._states.values()
        return min(one.worst_reward for one in states), min(one.worst_return for one in states)

    def _within_budget(self, decision: rules.Decision, scales: Scales) -> rules.Decision:
        budget = self._budget
        if budget is None or decision.response not in ("cut", "bridged"):
            return decision
        if decision.response == "cut":
            overspent = budget.spend_episode(self._episode)
        else:
            overspent = budget.spend_step(self._steps + self._step)
        if overspent is None:
            return decision
        worst_reward, worst_return = self._worst_so_far()
        advice = messages.FIX_OR_PENALISE.format(penalty=worst_return or -1.0)  # 0 would be none
        if has_blown_up(scales, "reward", -worst_reward):
            advice = messages.FIX_BLOW_UP
        reason = messages.OVER_BUDGET.format(overspent=overspent, budget=budget.share)
        return rules.stop(f"{reason} {advice}")

    def _mend(self, found: Inspection) -> Transition:
        state, worst = self._states[found.raw.owner], self._worst_so_far()[0]
        repaired = rules.repair(found, state, self.options.fault_reward, worst)
        state.hold(None if repaired.observation is ABSENT else pack(repaired.observation))
        return self.own_types.repaired(repaired)

    def _repair(self, found: Inspection, event: FaultEvent) -> Transition:
        repaired, fault = self._mend(found), found.faults[0]
        note = {"kind": fault.kind, "field": fault.field, "response": event.decision.response}
        return self._noted(repaired, note | ({"incident": event.path} if event.path else {}))

    def _noted(self, transition: Transition, note: dict[str, str]) -> Transition:
        if not self.options.annotate_info:
            return transition._replace(note=note)
        info = {**(transition.info or {}), "nanguard": self._for_info(note)}
        return transition._replace(note=note, info=info)

    def _for_info(self, note: dict[str, str]) -> dict[str, Any]:
        """Numbers by default, since some trainers store all of `info` in arrays."""
        if self.options.annotate_info == "text":
            return note
        return {name: int(note["response"] == name) for name in ("bridged", "cut", "retried")}

    def _warn_of_endless_episode(self) -> None:
        self._endless_at = -1
        warn(messages.ENDLESS_EPISODE.format(steps=rules.ENDLESS_STEPS))


def find_guard(env: object) -> Guard | None:
    """The guard of the outermost layer that has one."""
    return next((guard for guard in map(guard_on, layers(env)) if isinstance(guard, Guard)), None)


def wrapping_guard(env: object) -> Guard | None:
    """The guard that the script has wrapped around an env. One that stands in place is none."""
    guard = find_guard(env)
    return None if guard is None or guard._review else guard  # noqa: SLF001


def guard_of(env: object) -> Guard:
    """The guard of an env that must have one."""
    if (guard := find_guard(env)) is None:
        advice = "wrap it in nanguard_env.guard first" if is_env(env) else "pass the guarded env"
        raise ValueError(f"{type(env).__name__} has no guard: {advice}.")
    return guard
