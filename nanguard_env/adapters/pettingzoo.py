"""The guard for PettingZoo's Parallel and AEC envs."""

import math
from typing import Any

from gymnasium import Space
from pettingzoo import AECEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from ..faults.numbers import number_or_nan
from ..faults.options import Options
from ..faults.seat import ABSENT
from ..incidents.recipe import layers
from .roster import ByAgent, Results, Roster, RosterGuard


class _PettingZooGuard(RosterGuard):
    def _set_up(self, options: Options) -> None:
        env = self.env
        agents = getattr(env, "possible_agents", ())
        self._is_cut = self._cut_is_due = False
        self._roster = Roster(env, options, agents, env.observation_space, env.action_space)

    def observation_space(self, agent: Any) -> Space:
        return self._roster.presentation(agent).observation_space

    def action_space(self, agent: Any) -> Space:
        return self._roster.presentation(agent).action_space

    def state(self) -> Any:
        state, space = self.env.state(), getattr(self.env, "state_space", None)
        if space is not None:
            state, cut = self._roster.state(space, state)
            self._cut_is_due |= cut
        return state

    # Older trainers read these dicts, and would otherwise be forwarded to the env's own.
    @property
    def observation_spaces(self) -> dict[Any, Space]:
        return {agent: self.observation_space(agent) for agent in self.env.possible_agents}

    @property
    def action_spaces(self) -> dict[Any, Space]:
        return {agent: self.action_space(agent) for agent in self.env.possible_agents}


class GuardParallelEnv(_PettingZooGuard, BaseParallelWrapper):
    def __init__(self, env: Any, options: Options) -> None:
        BaseParallelWrapper.__init__(self, env)
        self._set_up(options)
        for layer in layers(env):
            if isinstance(layer, turn_based_aec_to_parallel_wrapper):
                self._roster.turn_taker = layer.aec_env

    @property
    def agents(self) -> list[Any]:
        return [] if self._is_cut else self.env.agents

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[ByAgent, ByAgent]:
        def reset_env(seed: Any) -> tuple[ByAgent, ByAgent]:
            observations, infos = self.env.reset(seed=seed, options=options)
            return self._for_all(observations), infos

        self._is_cut = self._cut_is_due = False
        return self._roster.reset(reset_env, seed, options)

    def step(self, actions: ByAgent) -> tuple[ByAgent, ...]:
        def step_env(actions: ByAgent) -> tuple[ByAgent, ...]:
            observations, *rest = self.env.step(actions)
            return self._for_all(observations), *rest

        results, cut = self._roster.step(actions, step_env, self.env.agents)
        self._is_cut = cut or self._cut_is_due
        if self._is_cut:
            ending = {agent: not ended for agent, ended in results.terminations.items()}
            results = results._replace(truncations={**results.truncations, **ending})
        return tuple(results)

    def _for_all(self, observations: ByAgent) -> ByAgent:
        """A live agent with no observation gets None, which is a fault."""
        return {**observations, **{a: None for a in self.env.agents if a not in observations}}


class GuardAECEnv(_PettingZooGuard, BaseWrapper):
    """Keeps its own copy of the env's dicts, so that it can repair them and end an episode."""

    def __init__(self, env: Any, options: Options) -> None:
        BaseWrapper.__init__(self, env)
        self._set_up(options)
        self._observed: ByAgent = {}
        self._latest: ByAgent = {}
        self._repaired: set[Any] = set()

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        def reset_env(seed: Any) -> tuple[ByAgent, ByAgent]:
            self.env.reset(seed=seed, options=options)
            return self._next_observation(), self.env.infos

        self._is_cut, self._cut_is_due, self._repaired = False, False, set()
        self._observed, infos = self._roster.reset(reset_env, seed, options)
        self._adopt(self.env.rewards, infos)
        self._cumulative_rewards = dict(self.env._cumulative_rewards)

    def step(self, action: Any) -> None:
        agent = self.agent_selection
        if self._is_cut:
            AECEnv._was_dead_step(self, action)
            return
        is_done = action is None and (self.terminations.get(agent) or self.truncations.get(agent))
        results, cut = self._roster.step(
            {agent: ABSENT if is_done else action}, self._step_env, self.agents
        )
        earlier = {**self._cumulative_rewards, agent: 0}
        self._observed = results.observations
        self._adopt(results.rewards, results.infos)
        # The env's own sum is spoilt from a repaired reward until the agent next acts.
        self._repaired.discard(agent)
        self._cumulative_rewards = dict(self.env._cumulative_rewards)
        for one, reward in results.rewards.items():
            if reward is not self._latest.get(one) or self._is_bad(one, self._cumulative_rewards):
                self._repaired.add(one)
            if one in self._repaired:
                self._cumulative_rewards[one] = earlier.get(one, 0) + reward
        if cut or self._cut_is_due:
            self._cut()

    def observe(self, agent: Any) -> Any:
        if agent in self._observed:
            return self._observed[agent]
        if self._is_cut:  # the env is not asked again: it is broken, and its faults are counted
            return self._roster.fallback(agent)
        observation = self.env.observe(agent)
        if observation is not None:
            observation, cut = self._roster.observe(agent, observation)
            if cut:
                self._cut()
        return observation

    def _step_env(self, actions: ByAgent) -> Results:
        env = self.env
        self._latest = {}
        (action,) = actions.values()
        env.step(action)
        self._latest = dict(env.rewards)
        rewards = dict(env.rewards)
        for agent in rewards:  # a fault that shows only in the sum, which is what `last` returns
            if agent not in self._repaired and self._is_bad(agent, env._cumulative_rewards):
                rewards[agent] = env._cumulative_rewards[agent]
        return Results(
            self._next_observation(), rewards, env.terminations, env.truncations, env.infos
        )

    def _is_bad(self, agent: Any, sums: ByAgent) -> bool:
        total = sums.get(agent, 0.0)
        return not (isinstance(total, int) or math.isfinite(number_or_nan(total)))

    def _next_observation(self) -> ByAgent:
        env = self.env
        agent = env.agent_selection
        if agent not in env.agents:
            return {}
        observation = env.observe(agent)
        is_done = env.terminations[agent] or env.truncations[agent]
        return {} if observation is None and is_done else {agent: observation}

    def _adopt(self, rewards: ByAgent, infos: ByAgent) -> None:
        env = self.env
        self.agents, self.agent_selection = list(env.agents), env.agent_selection
        self.terminations, self.truncations = dict(env.terminations), dict(env.truncations)
        self.rewards, self.infos = dict(rewards), dict(infos)

    def _cut(self) -> None:
        self._is_cut = True
        self._skip_agent_selection = None
        self.truncations = {agent: not self.terminations[agent] for agent in self.agents}
