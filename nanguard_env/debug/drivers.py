"""One calling convention, for `check`, over guarded single, parallel and turn-based envs."""

from typing import Any, NamedTuple

from gymnasium import Space

from ..compose import is_a
from ..faults.masks import NO_MASK, info_mask
from ..wrappers.base import true_action_space
from ..wrappers.check_finite import find_check, mask_method


class View(NamedTuple):
    """What one agent has just seen."""

    agent: Any
    observation: Any
    reward: Any
    mask: Any
    acts: bool


class Driver:
    """For a single env, whose one agent is None."""

    def __init__(self, env: Any, guarded: Any) -> None:
        self._env, self._guarded = env, guarded
        self._ask_mask = mask_method(env)

    def agents(self) -> list[Any]:
        return [None]

    def declared_spaces(self, agent: Any) -> tuple[Space, Space]:
        return self._env.observation_space, true_action_space(self._env)

    def action_space(self, agent: Any) -> Space:
        return self._guarded.action_space

    def reset(self, seed: int | None) -> list[View]:
        observation, info = self._guarded.reset(seed=seed)
        return [self._view(observation, None, info, False)]

    def step(self, actions: dict[Any, Any]) -> tuple[list[View], bool]:
        """The views, and whether the episode is over."""
        observation, reward, terminated, truncated, info = self._guarded.step(actions[None])
        ended = bool(terminated or truncated)
        return [self._view(observation, reward, info, ended)], ended

    def _view(self, observation: Any, reward: Any, info: Any, ended: bool) -> View:
        asks = self._ask_mask and not ended and "nanguard" not in (info or ())
        return View(None, observation, reward, self._ask_mask() if asks else _mask(info), True)


class _ParallelDriver(Driver):
    """For PettingZoo's ParallelEnv and RLlib's MultiAgentEnv."""

    def agents(self) -> list[Any]:
        return list(getattr(self._guarded, "possible_agents", ()))

    def declared_spaces(self, agent: Any) -> tuple[Space, Space]:
        observation_space_of, action_space_of = self._guarded._roster.spaces_of
        return observation_space_of(agent), action_space_of(agent)

    def action_space(self, agent: Any) -> Space:
        return self._guarded._roster.presentation(agent).action_space

    def reset(self, seed: int | None) -> list[View]:
        observations, infos = self._guarded.reset(seed=seed)
        return self._views(observations, {}, {}, {}, infos)

    def step(self, actions: dict[Any, Any]) -> tuple[list[View], bool]:
        results = self._guarded.step(actions)
        all_ended = any(flags.get("__all__") for flags in results[2:4])
        return self._views(*results), all_ended or (
            "__all__" not in results[2] and self._is_empty()
        )

    def _is_empty(self) -> bool:
        return not self._guarded.agents

    def _views(self, observations: Any, rewards: Any, *rest: Any) -> list[View]:
        terminations, truncations, infos = rest
        known = self.agents() or observations
        return [
            View(
                agent,
                observation,
                rewards.get(agent),
                _mask(infos.get(agent)),
                not (terminations.get(agent) or truncations.get(agent)),
            )
            for agent, observation in observations.items()
            if agent in known
        ]


class _TurnDriver(_ParallelDriver):
    """For PettingZoo's AECEnv."""

    def reset(self, seed: int | None) -> list[View]:
        self._guarded.reset(seed=seed)
        return self._next_view()

    def step(self, actions: dict[Any, Any]) -> tuple[list[View], bool]:
        self._guarded.step(next(iter(actions.values()), None))
        return self._next_view(), self._is_empty()

    def _next_view(self) -> list[View]:
        if self._is_empty():
            return []
        observation, reward, terminated, truncated, info = self._guarded.last()
        agent = self._guarded.agent_selection
        return [View(agent, observation, reward, _mask(info), not (terminated or truncated))]


def driver_for(env: Any, guarded: Any) -> Driver:
    if find_check(guarded) is not None:
        return Driver(env, guarded)
    return (_TurnDriver if is_a(env, "pettingzoo", "AECEnv") else _ParallelDriver)(env, guarded)


def _mask(info: Any) -> Any:
    mask = info_mask(info)
    return None if mask is NO_MASK else mask
