"""The guard for several agents, in terms of dicts by agent. Each library's adapter feeds it."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from ..errors import NanGuardError, warn
from ..faults import advice
from ..faults.options import Options
from ..faults.referee import Referee
from ..faults.seat import ABSENT, Seat, Turn
from ..faults.simulator import MujocoAlarm
from ..incidents.journal import FAULTY, Journal
from ..incidents.recipe import Recipe
from ..incidents.recorder import Recorder
from ..spaces.actions import action_map
from ..spaces.frozen import NONE, Frozen, freeze, join, plain_key
from .presentation import Presentation

ByAgent = dict[Any, Any]
STATE = "state()"


class Results(NamedTuple):
    observations: ByAgent
    rewards: ByAgent
    terminations: ByAgent
    truncations: ByAgent
    infos: ByAgent


class AgentsJournal(Journal):
    """Its actions are dicts by agent, and its observations dicts of (observation, reward)."""

    def _view(self, seat: Seat, action: Any, observation: Any, reward: float) -> tuple[Any, ...]:
        agent = plain_key(seat.agent)
        return (action or {}).get(agent), *observation.get(agent, (None, None))


class Roster:
    def __init__(
        self,
        env: Any,
        options: Options,
        agents: Iterable[Any],
        observation_space_of: Callable[[Any], Space],
        action_space_of: Callable[[Any], Space],
    ) -> None:
        self._env, self._options = env, options
        self.spaces_of = observation_space_of, action_space_of
        self._players: dict[Any, tuple[Seat, Presentation]] = {}
        self._declared: dict[Any, tuple[Space, ...]] = {}
        self._confirmed: set[Any] = set()
        self._warned = False
        self.turn_taker: Any = None
        """The turn-based env behind a parallel one, whose waiting agents have empty masks."""
        self.referee = Referee(options)
        self.journal: Journal | None = None
        if options.record_dir is not None:
            self.journal = AgentsJournal(env, options.max_history_mb)
            self.referee.recorder = Recorder(options, Recipe(env), self.journal)
        if agents := list(agents):
            observed, acted = (map(space_of, agents) for space_of in self.spaces_of)
            options.require_known_fields(observed, acted)
        for agent in agents:
            self.presentation(agent)

    def presentation(self, agent: Any) -> Presentation:
        return self._player(agent)[1]

    def seat(self, agent: Any) -> Seat:
        return self._player(agent)[0]

    def fallback(self, agent: Any) -> Any:
        """An observation for an agent that the env cannot be asked for."""
        seat, presentation = self._player(agent)
        return presentation.clip(seat.fallback())

    def reset(
        self, reset_env: Callable[[Any], tuple[ByAgent, ByAgent]], seed: Any, options: Any
    ) -> tuple[ByAgent, ByAgent]:
        results = Results({}, {}, {}, {}, {})

        def attempt(seed: Any) -> list[Turn]:
            nonlocal results
            for seat, _ in self._players.values():
                seat.begin_episode()
            self._confirmed.clear()
            if self.journal is not None:
                self.journal.begin(seed, options)
            try:
                observations, infos = reset_env(seed)
            except NanGuardError:
                raise
            except Exception as error:
                turns = [self.referee.crashed(self._nobody, NONE, error, 0)]
            else:
                results = Results(observations, {}, {}, {}, infos)
                turns = self._examine(results, {})
            self._log(NONE, turns)
            return turns

        turns = self.referee.start(attempt, seed)
        observations, *_, infos = self._hand_on(results, turns)
        return observations, infos

    def step(
        self, actions: ByAgent, step_env: Callable[[ByAgent], Any], live: Iterable[Any]
    ) -> tuple[Results, bool]:
        """The results to hand on, and whether the episode is cut. ABSENT is passed as None."""
        referee, live = self.referee, list(live)
        referee.step += 1
        if self.journal is not None and self.journal.watching:
            self.journal.before_step()
        sent: dict[Any, Frozen] = {}
        env_actions: ByAgent = {}
        turns = []
        for agent, action in actions.items():
            if action is ABSENT:
                sent[agent], env_actions[agent] = NONE, None
                continue
            seat = self.seat(agent)
            action, sent[agent], refused = referee.vet(seat, action, referee.step)
            if refused is not None:
                turns.append(refused)
            else:
                env_actions[agent] = seat.to_env(action) if seat.to_env else action

        results = Results({}, {}, dict.fromkeys(live, False), dict.fromkeys(live, False), {})
        try:
            results = results if turns else Results(*step_env(env_actions))
        except NanGuardError:
            raise
        except Exception as error:
            seats = [self.seat(agent) for agent in live] or [self._nobody]
            turns = [
                referee.crashed(s, sent.get(s.agent, NONE), error, referee.step) for s in seats
            ]
        if referee.step == referee.endless_at:
            referee.warn_of_endless_episode()
        turns = turns or self._examine(results, sent)
        self._log(join(sent, list(sent.values())), turns)
        faulty = [turn for turn in turns if turn.faults]
        cut = bool(faulty) and referee.settle(faulty)
        return self._hand_on(results, turns), cut

    def state(self, space: Space, state: Any) -> tuple[Any, bool]:
        """Check the state that a central critic sees, as if it were one more agent's view."""
        if STATE not in self._players:
            self._players[STATE] = self._new_player(STATE, space, spaces.Tuple([]))
        self._confirmed.add(STATE)
        return self.observe(STATE, state)

    def observe(self, agent: Any, observation: Any) -> tuple[Any, bool]:
        """Check an observation that was asked for between steps."""
        seat, presentation = self._player(agent)
        turn = Turn(seat, self.referee.step, observation, acts_next=False)
        turn.examine()
        if not turn.faults and agent == STATE:
            seat.last_good, seat.streak = turn.seen, 0
        cut = bool(turn.faults) and self.referee.settle([turn])
        return presentation.clip(turn.observation), cut

    @functools.cached_property
    def _nobody(self) -> Seat:
        """The seat of a fault that comes before any agent is there."""
        return Seat(spaces.Tuple([]), spaces.Tuple([]), self._options)

    def _player(self, agent: Any) -> tuple[Seat, Presentation]:
        if agent not in self._confirmed:  # an agent may have other spaces after a reset
            declared = tuple(space_of(agent) for space_of in self.spaces_of)
            if declared != self._declared.get(agent):
                self._declared[agent] = declared
                self._players[agent] = self._new_player(agent, *declared)
            self._confirmed.add(agent)
        return self._players[agent]

    def _new_player(
        self, agent: Any, observation_space: Space, action_space: Space
    ) -> tuple[Seat, Presentation]:
        options = self._options
        shown = Presentation(observation_space, action_space, options)
        seat = Seat(observation_space, shown.action_space, options, agent)
        seat.to_env = action_map(shown.env_action_space, options.normalize_actions)
        if shown.invented_bounds and not self._warned:
            self._warned = True
            warn(advice.invented_bounds(shown.invented_bounds))
        return seat, shown

    def _examine(self, results: Results, sent: dict[Any, Frozen]) -> list[Turn]:
        observations, rewards, terminations, truncations, infos = results
        alarm = MujocoAlarm.find(self._env.unwrapped)
        alarms = alarm.faults() if alarm else None
        turns = []
        for agent in {**observations, **rewards}:
            try:
                seat = self.seat(agent)
            except KeyError:  # an extra entry, such as a shared state, that has no space
                continue
            turn = Turn(
                seat,
                self.referee.step,
                observations.get(agent, ABSENT),
                rewards.get(agent, ABSENT),
                terminations.get(agent) or terminations.get("__all__", False),
                truncations.get(agent) or truncations.get("__all__", False),
                infos.get(agent, {}),
                sent.get(agent, NONE),
            )
            turn.acts_next = self.turn_taker is None or self.turn_taker.agent_selection == agent
            turns.append(self.referee.examine(turn, alarms))
        return turns

    def _log(self, action: Frozen, turns: list[Turn]) -> None:
        if self.journal is None:
            return
        turns = sorted(turns, key=lambda turn: str(turn.seat.agent))  # an env may go by a set
        parts = []
        for turn in turns:
            form, data = NONE if turn.reward is ABSENT else freeze(turn.logged_reward)
            parts.append((("tuple", (turn.seen[0], form)), turn.seen[1] + data))
        seen = join([turn.seat.agent for turn in turns], parts)
        faulty = any(turn.faults for turn in turns)
        self.journal.add(action, seen, 0.0, FAULTY if faulty else any(t.ended for t in turns))

    def _hand_on(self, results: Results, turns: list[Turn]) -> Results:
        observations, rewards, infos = (
            dict(part) for part in (results.observations, results.rewards, results.infos)
        )
        for turn in turns:
            agent = turn.seat.agent
            if agent not in self._players:
                continue
            if turn.observation is not ABSENT:
                observations[agent] = self.presentation(agent).clip(turn.observation)
            if turn.reward is not ABSENT:
                rewards[agent] = turn.reward
            # RLlib refuses an info for an agent that has no observation.
            if "nanguard" in (turn.info or ()) and (agent in observations or agent in infos):
                infos[agent] = turn.info
        return results._replace(observations=observations, rewards=rewards, infos=infos)


class RosterGuard:
    """What `stats` and replay need from a multi-agent guard."""

    env: Any
    _roster: Roster

    @property
    def _referee(self) -> Referee:
        return self._roster.referee

    def _nanguard_stats(self) -> dict[str, Any]:
        return self._referee.stats()

    def _guarded_env(self) -> Any:
        return self.env
