"""One calling convention, for `check`, over guarded single, parallel and turn-based envs."""

from collections.abc import Hashable
from typing import Any

import gymnasium as gym
from gymnasium import Space

from ..batch.guard import BatchGuard
from ..core.agents import AgentsGuard, ByAgent
from ..core.guard import guard_of
from ..faults import Transition, info_mask
from ..stack import is_a, mask_method, true_action_space
from .batch_driver import BatchDriver


class EnvDriver:
    """For a single env, whose one agent is None."""

    def __init__(self, env: gym.Env, guarded: gym.Env) -> None:
        self.agents, self._guarded = [None], guarded
        self._spaces = env.observation_space, true_action_space(env)
        self._ask_mask = mask_method(env)

    def spaces(self, agent: Hashable) -> tuple[Space, Space, Space]:
        """The env's own observation and action spaces, and the guard's action space."""
        return *self._spaces, self._guarded.action_space

    def reset(self, seed: int | None) -> list[Transition]:
        observation, info = self._guarded.reset(seed=seed)
        return [self._view(observation, None, info, False)]

    def step(self, actions: ByAgent) -> tuple[list[Transition], bool]:
        """What each agent sees next, with the mask to obey, and whether the episode is over."""
        observation, reward, terminated, truncated, info = self._guarded.step(actions[None])
        ended = bool(terminated or truncated)
        return [self._view(observation, reward, info, ended)], ended

    def _view(self, observation: object, reward: object, info: dict, ended: bool) -> Transition:
        ask = None if ended or "nanguard" in (info or ()) else self._ask_mask
        return Transition(0, observation, reward, mask=ask() if ask else info_mask(info))


class _ParallelDriver:
    """For PettingZoo's ParallelEnv and RLlib's MultiAgentEnv."""

    def __init__(self, guard: AgentsGuard, guarded: Any) -> None:
        self._guard, self._guarded = guard, guarded

    @property
    def agents(self) -> list[Hashable]:
        return list(getattr(self._guarded, "possible_agents", ()))

    def spaces(self, agent: Hashable) -> tuple[Space, Space, Space]:
        check = self._guard.check_for(agent)
        return *check.declared_spaces, check.action_space

    def reset(self, seed: int | None) -> list[Transition]:
        observations, infos = self._guarded.reset(seed=seed)
        return self._views(observations, {}, {}, {}, infos)

    def step(self, actions: ByAgent) -> tuple[list[Transition], bool]:
        results = self._guarded.step(actions)
        all_ended = any(flags.get("__all__") for flags in results[2:4])
        is_empty = "__all__" not in results[2] and not self._guarded.agents
        return self._views(*results), all_ended or is_empty

    def _views(self, observations: ByAgent, rewards: ByAgent, *rest: ByAgent) -> list[Transition]:
        terminations, truncations, infos = rest
        views = []
        for agent, seen in observations.items():
            acts = not (terminations.get(agent) or truncations.get(agent))
            views.append(_view(agent, seen, rewards.get(agent), infos.get(agent), acts))
        return [view for view in views if view.agent in (self.agents or observations)]


class _TurnDriver(_ParallelDriver):
    """For PettingZoo's AECEnv."""

    def reset(self, seed: int | None) -> list[Transition]:
        self._guarded.reset(seed=seed)
        return self._next_view()

    def step(self, actions: ByAgent) -> tuple[list[Transition], bool]:
        self._guarded.step(next(iter(actions.values()), None))
        return self._next_view(), not self._guarded.agents

    def _next_view(self) -> list[Transition]:
        if not self._guarded.agents:
            return []
        observation, reward, terminated, truncated, info = self._guarded.last()
        agent = self._guarded.agent_selection
        return [_view(agent, observation, reward, info, not (terminated or truncated))]


def driver_for(env: gym.Env, guarded: gym.Env) -> EnvDriver | _ParallelDriver | BatchDriver:
    """The driver for an env and its guarded form."""
    if isinstance(guard := guard_of(guarded), BatchGuard):
        return BatchDriver(guard, guarded)
    if not isinstance(guard, AgentsGuard):
        return EnvDriver(env, guarded)
    return (_TurnDriver if is_a(env, "pettingzoo", "AECEnv") else _ParallelDriver)(guard, guarded)


def _view(agent: Hashable, seen: object, reward: object, info: object, acts: bool) -> Transition:
    return Transition(0, seen, reward, mask=info_mask(info), acts_next=acts, agent=agent)
