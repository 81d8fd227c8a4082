"""One calling convention, for `check`, over guarded single, parallel and turn-based envs."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import gymnasium as gym
from gymnasium import Space

from ...checks.masks import info_mask
from ...checks.transition import ABSENT
from ...core.agents import AgentsGuard, ByAgent
from ...core.guard import guard_of
from ...stack import is_a, mask_method, true_action_space


class View(NamedTuple):
    """What one agent has just seen."""

    agent: Any
    observation: Any
    reward: Any
    mask: Any
    acts: bool


class EnvDriver:
    """For a single env, whose one agent is None."""

    def __init__(self, env: gym.Env, guarded: gym.Env) -> None:
        self.agents, self._guarded = [None], guarded
        self._spaces = env.observation_space, true_action_space(env)
        self._ask_mask = mask_method(env)

    def spaces(self, agent: Hashable) -> tuple[Space, Space, Space]:
        """The env's own observation and action spaces, and the guard's action space."""
        return *self._spaces, self._guarded.action_space

    def reset(self, seed: int | None) -> list[View]:
        """What each agent sees first."""
        observation, info = self._guarded.reset(seed=seed)
        return [self._view(observation, None, info, False)]

    def step(self, actions: ByAgent) -> tuple[list[View], bool]:
        """The views, and whether the episode is over."""
        observation, reward, terminated, truncated, info = self._guarded.step(actions[None])
        ended = bool(terminated or truncated)
        return [self._view(observation, reward, info, ended)], ended

    def _view(self, observation: object, reward: object, info: dict, ended: bool) -> View:
        ask = None if ended or "nanguard" in (info or ()) else self._ask_mask
        return View(None, observation, reward, ask() if ask else _mask(info), True)


class _ParallelDriver:
    """For PettingZoo's ParallelEnv and RLlib's MultiAgentEnv."""

    def __init__(self, guard: AgentsGuard, guarded: Any) -> None:
        self._guard, self._guarded = guard, guarded

    @property
    def agents(self) -> list[Hashable]:
        return list(getattr(self._guarded, "possible_agents", ()))

    def spaces(self, agent: Hashable) -> tuple[Space, Space, Space]:
        return *self._guard.declared_spaces(agent), self._guard.spaces(agent).action

    def reset(self, seed: int | None) -> list[View]:
        observations, infos = self._guarded.reset(seed=seed)
        return self._views(observations, {}, {}, {}, infos)

    def step(self, actions: ByAgent) -> tuple[list[View], bool]:
        results = self._guarded.step(actions)
        all_ended = any(flags.get("__all__") for flags in results[2:4])
        return self._views(*results), all_ended or not (
            "__all__" in results[2] or self._guarded.agents
        )

    def _views(self, observations: ByAgent, rewards: ByAgent, *rest: ByAgent) -> list[View]:
        terminations, truncations, infos = rest
        known = self.agents or observations
        done = {
            agent for agent in observations if terminations.get(agent) or truncations.get(agent)
        }
        return [
            View(agent, observation, rewards.get(agent), _mask(infos.get(agent)), agent not in done)
            for agent, observation in observations.items()
            if agent in known
        ]


class _TurnDriver(_ParallelDriver):
    """For PettingZoo's AECEnv."""

    def reset(self, seed: int | None) -> list[View]:
        self._guarded.reset(seed=seed)
        return self._next_view()

    def step(self, actions: ByAgent) -> tuple[list[View], bool]:
        self._guarded.step(next(iter(actions.values()), None))
        return self._next_view(), not self._guarded.agents

    def _next_view(self) -> list[View]:
        if not self._guarded.agents:
            return []
        observation, reward, terminated, truncated, info = self._guarded.last()
        agent = self._guarded.agent_selection
        return [View(agent, observation, reward, _mask(info), not (terminated or truncated))]


def driver_for(env: gym.Env, guarded: gym.Env) -> EnvDriver | _ParallelDriver:
    """The driver for an env and its guarded form."""
    if not isinstance(guard := guard_of(guarded), AgentsGuard):
        return EnvDriver(env, guarded)
    return (_TurnDriver if is_a(env, "pettingzoo", "AECEnv") else _ParallelDriver)(guard, guarded)


def _mask(info: object) -> object:
    return None if (mask := info_mask(info)) is ABSENT else mask
