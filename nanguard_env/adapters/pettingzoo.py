"""The adapters for PettingZoo's Parallel and AEC envs."""

import contextlib
import copy
import math
from collections.abc import Hashable
from typing import Any

from gymnasium import Space
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.utils.conversions import turn_based_aec_to_parallel_wrapper as _TurnBasedToParallel
from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from ..core.agents import AgentsGuard, ByAgent, nan_as
from ..faults import ABSENT
from ..options import Options
from ..stack import layers
from ..transparent import Transparent
from ..values import number_or_nan

_TURNS = {"agents", "agent_selection", "_skip_agent_selection"}
_AEC_STATE = _TURNS | {"terminations", "truncations", "rewards", "infos", "_cumulative_rewards"}


class _PettingZooAdapter(Transparent):
    env: Any

    def __init__(self, env: ParallelEnv | AECEnv, options: Options) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        converters = (w for w in layers(self.env) if isinstance(w, _TurnBasedToParallel))
        self._turn_based = next((converter.aec_env for converter in converters), None)
        self.is_cut = False
        agents = getattr(self.env, "possible_agents", ())
        self._guard = AgentsGuard(self.env, options, agents, self._own_spaces, self._acts_next)
        self._become_transparent()

    def render(self, *args: object, **keywords: object) -> Any:
        return self.env.render(*args, **keywords)

    def close(self, *args: object, **keywords: object) -> None:
        self._guard.close()
        self.env.close(*args, **keywords)

    def _own_spaces(self, agent: Hashable) -> tuple[Space, Space]:
        return self.env.observation_space(agent), self.env.action_space(agent)

    def _acts_next(self, agent: Hashable) -> bool:
        """A turn-based env behind a parallel one gives its waiting agents empty masks."""
        return self._turn_based is None or self._turn_based.agent_selection == agent

    def observation_space(self, agent: Hashable) -> Space:
        return self._guard.check_for(agent).observation_space

    def action_space(self, agent: Hashable) -> Space:
        return self._guard.check_for(agent).action_space

    def state(self) -> object:
        state, space = self._guard.traced(self.env.state)(), getattr(self.env, "state_space", None)
        return state if space is None else self._guard.state(space, state)

    # Older trainers read these dicts, and would otherwise be forwarded to the env's own.
    @property
    def observation_spaces(self) -> dict[Any, Space]:
        return {agent: self.observation_space(agent) for agent in self.env.possible_agents}

    @property
    def action_spaces(self) -> dict[Any, Space]:
        return {agent: self.action_space(agent) for agent in self.env.possible_agents}


class GuardParallelEnv(_PettingZooAdapter, BaseParallelWrapper):
    """Ends an episode by truncating every agent, and emptying `agents`."""

    @property
    def agents(self) -> list[Any]:
        return [] if self.is_cut else self.env.agents

    def reset(self, seed: int | None = None, options: object = None, **keywords: object) -> Any:
        def reset_env(seed: int | None) -> tuple[ByAgent, ByAgent]:
            observations, infos = self.env.reset(seed=seed, options=options, **keywords)
            return self._for_all(observations), infos

        self.is_cut = False
        return self._guard.reset(reset_env, seed, options, keywords)

    def step(self, actions: ByAgent, **keywords: object) -> tuple[ByAgent, ...]:
        results, is_cut = self._guard.step(actions, self._step_env, self.env.agents, keywords)
        if is_cut or self.is_cut:  # a write is slow, as it may be the env's
            self.is_cut = is_cut
        if is_cut:
            ending = {agent: not ended for agent, ended in results.terminations.items()}
            results = results._replace(truncations={**results.truncations, **ending})
        return tuple(results)

    def _step_env(self, actions: ByAgent, **keywords: object) -> tuple[ByAgent, ...]:
        observations, *rest = self.env.step(actions, **keywords)
        return self._for_all(observations), *rest

    def _for_all(self, observations: ByAgent) -> ByAgent:
        """A live agent with no observation gets None, which is a fault."""
        for agent in self.env.agents:
            if agent not in observations:
                observations = {**observations, agent: None}
        return observations


class GuardAECEnv(_PettingZooAdapter, BaseWrapper):
    """Keeps its own copy of the env's dicts, so that it can repair them and end an episode."""

    terminations: ByAgent
    truncations: ByAgent
    _cumulative_rewards: ByAgent

    def __init__(self, env: AECEnv, options: Options) -> None:
        self._observed: ByAgent = {}
        self._latest: ByAgent = {}
        self._repaired: set[Any] = set()
        super().__init__(env, options)

    def __setattr__(self, name: str, value: object) -> None:
        (object.__setattr__ if name in _AEC_STATE else Transparent.__setattr__)(self, name, value)

    def reset(self, seed: int | None = None, options: object = None, **keywords: object) -> None:
        def reset_env(seed: int | None) -> tuple[ByAgent, ByAgent]:
            self.env.reset(seed=seed, options=options, **keywords)
            return self._next_observation(), self.env.infos

        self.is_cut, self._repaired = False, set()
        self._observed, infos = self._guard.reset(reset_env, seed, options, keywords)
        self._adopt(self.env.rewards, infos)

    def step(self, action: object, **keywords: object) -> None:
        agent = self.agent_selection
        if self.is_cut:
            self._was_dead_step(action)
            return
        is_done = action is None and (self.terminations.get(agent) or self.truncations.get(agent))
        actions = {agent: ABSENT if is_done else action}
        results, cut = self._guard.step(actions, self._step_env, self.agents, keywords)
        earlier = {**self._cumulative_rewards, agent: 0}
        self._observed = results.observations
        self._adopt(results.rewards, results.infos)
        # The env's own sum is spoilt from a repaired reward until the agent next acts.
        self._repaired.discard(agent)
        for one, reward in results.rewards.items():
            if reward is not self._latest.get(one) or self._is_bad(one, self._cumulative_rewards):
                self._repaired.add(one)
            if one in self._repaired:
                total = number_or_nan(earlier.get(one, 0)) + number_or_nan(reward)
                self._cumulative_rewards[one] = total
        if cut:
            self.is_cut, self._skip_agent_selection = True, None
            self.terminations = nan_as(False, self.terminations)
            self.truncations = {agent: not self.terminations[agent] for agent in self.agents}

    def observe(self, agent: Hashable) -> Any:
        if agent in self._observed:
            return self._observed[agent]
        if self.is_cut:  # the env is not asked again: it is broken, and its faults are counted
            return self._guard.fallback(agent)
        observation = self._guard.traced(self.env.observe)(agent)
        return None if observation is None else self._guard.observe(agent, observation)

    # A guard in place has no copy that the script could read, so it calls these three.

    def read_env(self) -> None:
        """Take on the env's dicts, as they are now."""
        self._adopt(self.env.rewards, self.env.infos)

    def write_env(self) -> None:
        """Give the env its dicts as they are after any repair or cut."""
        for name in _AEC_STATE & vars(self).keys():
            if self.is_cut or name not in _TURNS:
                with contextlib.suppress(AttributeError):  # it is a property
                    setattr(self.env, name, copy.copy(vars(self)[name]))

    def forget_observation(self, agent: Hashable) -> None:
        """So that the env is asked for the next."""
        self._observed.pop(agent, None)

    def _step_env(self, actions: ByAgent, **keywords: object) -> tuple[ByAgent, ...]:
        env = self.env
        self._latest = {}
        (action,) = actions.values()
        env.step(action, **keywords)
        self._latest = dict(env.rewards)
        rewards, sums = dict(env.rewards), self._own_sums()
        for agent in rewards:  # a fault that shows only in the sum, which is what `last` returns
            if agent not in self._repaired and self._is_bad(agent, sums):
                rewards[agent] = sums[agent]
        return self._next_observation(), rewards, env.terminations, env.truncations, env.infos

    def _own_sums(self) -> ByAgent:
        return dict(self.env._cumulative_rewards)  # noqa: SLF001 (it is part of the AEC API)

    def _is_bad(self, agent: Hashable, sums: ByAgent) -> bool:
        total = sums.get(agent, 0.0)
        if isinstance(total, int):
            return False
        return not math.isfinite(total if isinstance(total, float) else number_or_nan(total))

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
        self._cumulative_rewards = self._own_sums()
