"""The guard for several agents, in terms of dicts by agent."""

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import Space, spaces

from ..capture import AgentsJournal, Answers
from ..faults import ABSENT, Inspection, MujocoAlarm, StandaloneCheck, Transition
from ..options import Options
from ..recovery import rules
from ..spaces import require_known_fields, with_own_keys
from ..stack import innermost
from ..values import NONE, Packed, join, plain_key, quietly, unpack
from ..values.tensors import PLAIN_TYPES, has_tensors
from .guard import Guard, Limits

ByAgent = dict[Any, Any]
STATE = "state()"  # the agent whose observation is the state that a central critic sees
_NOTHING = spaces.Tuple([])


class Results(NamedTuple):
    """What a step or reset returned."""

    observations: ByAgent
    rewards: ByAgent
    terminations: ByAgent
    truncations: ByAgent
    infos: ByAgent


class AgentsGuard(Guard):
    """`declared_spaces` gives an agent's own spaces, and `acts_next` whether it is its turn."""

    def __init__(
        self,
        env: object,
        options: Options,
        agents: Iterable[Hashable],
        declared_spaces: Callable[[Hashable], tuple[Space, Space]],
        acts_next: Callable[[Hashable], bool] | None = None,
    ) -> None:
        super().__init__(env, options, Limits())
        self._declared_spaces, self._acts_next = declared_spaces, acts_next
        self._checks: dict[Hashable, StandaloneCheck] = {}
        self._confirmed: set[Hashable] = set()  # whose spaces were read in this episode
        self._repaired: set[Hashable] = set()  # who was faulty when asked for since the last call
        self._cut_is_due = False
        self._last_faulty: dict[Hashable, tuple[int, int]] = {}  # the episode and step
        self._base = innermost(env)
        self._alarm = self._find_alarm()
        self._no_agent = self._new_check(_NOTHING, _NOTHING)
        if agents := list(agents):
            require_known_fields(options, *zip(*map(declared_spaces, agents), strict=True))
        for agent in agents:
            self.check_for(agent)
        self._new_journal = functools.partial(AgentsJournal, env)
        self.record_to(options)

    def check_for(self, agent: Hashable) -> StandaloneCheck:
        """An agent's check, which has the spaces to present for it."""
        if agent not in self._confirmed:  # an agent may have other spaces after a reset
            declared = self._declared_spaces(agent)
            known = self._checks.get(agent)
            if known is None or quietly(operator.ne)(declared, known.declared_spaces):
                self._checks[agent] = self._new_check(*declared, self._reward_space(agent))
            self._confirmed.add(agent)
        return self._checks[agent]

    def fallback(self, agent: Hashable) -> object:
        """An observation for an agent that the env cannot be asked for."""
        check = self.check_for(agent)
        return check.clip(rules.fallback(check, self._states[agent]))

    def reset(
        self,
        reset_env: Callable[[int | None], Any],
        seed: int | None,
        options: object,
        keywords: dict[str, object],
    ) -> tuple[ByAgent, ByAgent]:
        """Reset the env, until that is clean. `reset_env(seed)` returns observations and infos."""
        results = Results({}, {}, {}, {}, {})

        def attempt(seed: int | None) -> list[Inspection]:
            nonlocal results
            self._confirmed, self._repaired, self._cut_is_due = set(), set(), False
            try:
                observations, infos = self.traced(reset_env)(seed)
            except Exception as error:
                return [self._crashed(self._no_agent, Transition(0), error)]
            results = Results(observations, {}, {}, {}, infos)
            self._alarm = self._find_alarm()
            return self._inspect(results, {}, self._read_alarm())

        transitions = self._reset(attempt, seed, options, keywords)
        observations, *_, infos = self._merge(results, transitions)
        return observations, infos

    def step(
        self,
        actions: ByAgent,
        step_env: Callable[..., Any],
        live: Iterable[Hashable],
        keywords: dict[str, object],
    ) -> tuple[Results, bool]:
        """The results to hand on, and whether the episode is cut. ABSENT is passed as None."""
        self._step += 1
        self._repaired.clear()
        live, journal = list(live), self._journal
        if journal is not None and journal.watching:
            journal.keep_snapshots()
        if journal is not None and keywords:
            journal.keep_keywords(keywords)
        env_actions, sent, inspections = self._admit(actions)
        results = None
        try:
            if not inspections:
                results = Results(*self.traced(step_env)(env_actions, **keywords))
        except Exception as error:
            checks = {agent: self.check_for(agent) for agent in live} or {None: self._no_agent}
            for agent, check in checks.items():
                whose = Transition(self._step, action=sent.get(agent, NONE), agent=agent)
                inspections.append(self._crashed(check, whose, error))
        if self._step == self._endless_at:
            self._warn_of_endless_episode()
        if results is None:
            results = Results({}, {}, dict.fromkeys(live, False), dict.fromkeys(live, False), {})
        elif not (alarm := self._read_alarm()) and (passed := self._passed(results, sent)):
            return passed, self._cut_is_due
        else:
            inspections = self._inspect(results, sent, alarm)
        transitions, response = self._conclude(inspections, join(sent, sent.values()))
        if response is not None:
            results = results._replace(
                terminations=nan_as(False, results.terminations),
                truncations=nan_as(True, results.truncations),
            )
        return self._merge(results, transitions), response == "cut" or self._cut_is_due

    def state(self, space: Space, state: object) -> object:
        """Check the state that a central critic sees, as if it were one more agent's view."""
        if STATE not in self._checks:
            self._checks[STATE] = self._new_check(space, _NOTHING)
        self._confirmed.add(STATE)
        check, is_known = self._checks[STATE], STATE in self._shapes.seen
        if is_known and STATE not in self._repaired and (seen := check.observation.screen(state)):
            self._states[STATE].accept(seen, 0.0)
            return check.clip(state)
        return self.observe(STATE, state)

    def observe(self, agent: Hashable, observation: object) -> object:
        """Check what was asked for between steps. If that cuts the episode, the next step does."""
        check = self.check_for(agent)
        if agent in self._repaired:  # however often it is read, it is one fault
            return self.fallback(agent)
        found = check.inspect(Transition(self._step, observation, acts_next=False, agent=agent))
        if not found.faults and agent != STATE:  # only an agent's own turn ends its bad steps
            return check.clip(found.filled.observation)
        (transition,), response = self._conclude([found], None)
        self._cut_is_due |= response == "cut"
        if response is not None:
            self._repaired.add(agent)
        return check.clip(transition.observation)

    def action_spaces(self) -> list[Space]:
        return [check.acted for check in self._checks.values()]

    def unpack_action(self, action: Packed) -> ByAgent:
        known = {plain_key(agent): agent for agent in self._checks}
        actions = {known.get(name, name): one for name, one in unpack(action).items()}
        for agent in actions.keys() & self._checks.keys():
            actions[agent] = with_own_keys(self._checks[agent].acted, actions[agent])
        return actions

    def _reward_space(self, agent: Hashable) -> spaces.Box | None:
        """MOMAland's envs have a method for it."""
        ask = getattr(self._base, "reward_space", None)
        space = ask(agent) if callable(ask) else ask
        return space if isinstance(space, spaces.Box) else None

    def _lasts(self, found: Inspection) -> bool:
        """Where agents take turns, the others' moves come between those of a lasting fault."""
        episode, step = self._last_faulty.get(found.raw.agent, (-1, 0))
        self._last_faulty[found.raw.agent] = self._episode, self._step
        a_round = len(self._checks) if self._acts_next else 1
        return episode == self._episode and self._step - step <= a_round

    def _admit(self, actions: ByAgent) -> tuple[ByAgent, dict[Hashable, Packed], list[Inspection]]:
        """The actions for the env, copies of the policy's, and an inspection of each bad one."""
        env_actions: ByAgent = {}
        sent, refused = {}, []
        for agent, action in actions.items():
            if action is ABSENT:
                env_actions[agent], sent[agent] = None, NONE
                continue
            check = self._checks[agent] if agent in self._confirmed else self.check_for(agent)
            filled, found = action, None
            if (packed := check.action.screen(action)) is None:
                filled, packed, found = check.inspect_action(action, self._step, agent)
                refused += found
            env_actions[agent], sent[agent] = None if found else check.to_env(filled), packed
            if type(action) not in PLAIN_TYPES and not found and has_tensors(action):
                env_actions[agent] = self.own_types.action(action, env_actions[agent], check.to_env)
        return env_actions, sent, refused

    def _passed(self, results: Results, sent: dict[Hashable, Packed]) -> Results | None:
        """What to hand on of a step that is surely healthy. None means: look carefully."""
        observations, rewards, terminations, truncations, infos = results
        observations, rewards = dict(observations), dict(rewards)
        has_endings = any(terminations.values()) or any(truncations.values())
        if has_endings and any(v != v for v in (*terminations.values(), *truncations.values())):
            return None
        checks, confirmed = self._checks, self._confirmed
        have_seen, were_paid = self._shapes.seen, self._shapes.paid
        answers: Answers = {}
        for agent in observations | rewards:
            if agent not in confirmed and not self._has_spaces(agent):
                continue
            check = checks[agent]
            if check.fills:
                _fill(check, agent, observations, rewards)
            seen: Any = NONE
            pay = None
            if agent in rewards:
                pay = rewards[agent]
                if type(pay) is not float or not abs(pay) <= check.reward.screen_limit:
                    pay = check.screen_reward(pay)
                if pay is None or agent not in were_paid:
                    return None
            if agent in observations:
                observation, masks = observations[agent], check.masks
                seen = check.observation.screen(observation)
                if seen is None or agent not in have_seen:
                    return None
                may_be_masked = masks.enabled and (masks.observed or (infos and infos.get(agent)))
                if may_be_masked and self._has_bad_mask(agent, observation, results):
                    return None
                if check.clip.plan:
                    observations[agent] = check.clip(observation)
            answers[agent] = seen, pay
        for agent, (seen, pay) in answers.items():
            state = self._states[agent]
            state.accept(None if seen is NONE else seen, pay or 0.0)
            if checks[agent].objectives is not None and pay is not None:
                state.accept_objectives(checks[agent].objectives_in(rewards[agent]))
        if self._journal is not None:
            has_ended = has_endings and any(_has_ended(agent, results) for agent in answers)
            self._journal.add_answers(join(sent, sent.values()), answers, has_ended)
        return Results(observations, rewards, terminations, truncations, infos)

    def _has_bad_mask(self, agent: Hashable, seen: object, results: Results) -> bool:
        if _has_ended(agent, results) or not (self._acts_next is None or self._acts_next(agent)):
            return False
        info = (results.infos or {}).get(agent)
        return bool(self._checks[agent].masks.faults(seen, info, ABSENT))

    def _has_spaces(self, agent: Hashable) -> bool:
        """An extra entry, such as a shared state, has none."""
        try:
            self.check_for(agent)
        except KeyError:
            return False
        return True

    def _find_alarm(self) -> MujocoAlarm | None:
        """The agents may share out a single env, as in MaMuJoCo."""
        held = (env.unwrapped for env in vars(self._base).values() if isinstance(env, gym.Env))
        return MujocoAlarm.find(self._base, *held)

    def _read_alarm(self) -> str:
        return "" if self._alarm is None else self._alarm.read()

    def _inspect(self, results: Results, sent: ByAgent, alarm: str) -> list[Inspection]:
        observations, rewards, *ends, infos = results
        inspections = []
        for agent in filter(self._has_spaces, {**observations, **rewards}):
            values = observations.get(agent, ABSENT), rewards.get(agent, ABSENT)
            terminated, truncated = (one.get(agent) or one.get("__all__", False) for one in ends)
            info = (infos or {}).get(agent, {})
            parts = *values, terminated, truncated, info, sent.get(agent, NONE)
            acts_next = self._acts_next is None or self._acts_next(agent)
            raw = Transition(self._step, *parts, alarm=alarm, acts_next=acts_next, agent=agent)
            inspections.append(self._checks[agent].inspect(raw))
        return inspections

    def _merge(self, results: Results, transitions: list[Transition]) -> Results:
        observations, rewards, infos = dict(results[0]), dict(results[1]), results.infos
        for one in transitions:
            if one.agent not in self._checks:
                continue
            if one.observation is not ABSENT:
                observations[one.agent] = self.check_for(one.agent).clip(one.observation)
            if one.reward is not ABSENT:
                rewards[one.agent] = one.reward
            # RLlib refuses an info for an agent that has no observation.
            if one.note and (one.agent in observations or one.agent in (infos or ())):
                infos = {**(infos or {}), one.agent: one.info}
        return Results(observations, rewards, results.terminations, results.truncations, infos)


def _fill(check: StandaloneCheck, agent: Hashable, observations: ByAgent, rewards: ByAgent) -> None:
    if agent in observations:
        observations[agent] = check.observation.fill(observations[agent])
    if agent in rewards:
        rewards[agent] = check.fill_reward(rewards[agent])


def _has_ended(agent: Hashable, results: Results) -> bool:
    ends = results.terminations, results.truncations
    return any(one.get(agent) or one.get("__all__") for one in ends)


def nan_as(meaning: bool, flags: ByAgent) -> ByAgent:
    """The flags, with that in place of each NaN."""
    return {agent: meaning if flag != flag else flag for agent, flag in flags.items()}
