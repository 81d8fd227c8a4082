"""The guard around RLlib's MultiAgentEnv."""

from collections.abc import Hashable
from typing import Any

from gymnasium import Space, spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from ..core.agents import AgentsGuard, ByAgent
from ..libraries.ray import copy_agent_ids
from ..options import Options
from ..transparent import Transparent

_COPIED = {"agents", "possible_agents", "metadata", "render_mode", "np_random"}  # both have these


class GuardMultiAgentEnv(Transparent, MultiAgentEnv):
    """It is no Wrapper, since RLlib reads spaces from `unwrapped` and steps it."""

    def __init__(self, env: MultiAgentEnv, options: Options) -> None:
        self.env, base = env, env.unwrapped
        copy_agent_ids(base, self)
        self.agents = list(base.agents)
        known = base.possible_agents or base.agents or base.observation_spaces
        self.possible_agents = list(known or self.get_agent_ids())
        super().__init__()
        self.metadata, self.render_mode = env.metadata, env.render_mode
        self._live: list[Any] = []
        self._guard = AgentsGuard(env, options, self.possible_agents, self._own_spaces)
        for name in ("observation_space", "action_space"):
            self._declare_spaces(name)
        self._become_transparent()

    def _beneath(self) -> object:
        return self.env.unwrapped

    def __setattr__(self, name: str, value: object) -> None:
        if name in _COPIED and self._is_transparent:
            setattr(self._beneath(), name, value)
        super().__setattr__(name, value)

    def get_observation_space(self, agent_id: Hashable) -> Space:
        return self._guard.check_for(agent_id).observation_space

    def get_action_space(self, agent_id: Hashable) -> Space:
        return self._guard.check_for(agent_id).action_space

    def reset(self, *, seed: int | None = None, options: object = None, **keywords: object) -> Any:
        def reset_env(seed: int | None) -> tuple[ByAgent, ByAgent]:
            return self.env.reset(seed=seed, options=options, **keywords)

        result = self._guard.reset(reset_env, seed, options, keywords)
        self._live = list(result[0])
        self._follow_agents()
        return result

    def step(self, action_dict: ByAgent, **keywords: object) -> tuple[ByAgent, ...]:
        results, cut = self._guard.step(action_dict, self.env.step, self._live, keywords)
        terminations, truncations = results.terminations, results.truncations
        agents = dict.fromkeys([*self._live, *results.observations])
        self._live = [one for one in agents if not (terminations.get(one) or truncations.get(one))]
        if cut:
            # RLlib wants a last observation and reward for each agent, also out of its turn.
            waiting = {agent: self._guard.fallback(agent) for agent in self._live}
            results = results._replace(
                observations={**waiting, **results.observations},
                rewards={**dict.fromkeys(waiting, 0.0), **results.rewards},
                terminations={"__all__": False, **terminations},
                truncations={**truncations, **dict.fromkeys(self._live, True), "__all__": True},
            )
        self._follow_agents()
        return tuple(results)

    def render(self, *args: object, **keywords: object) -> Any:
        return self.env.render(*args, **keywords)

    def close(self, *args: object, **keywords: object) -> None:
        self._guard.close()
        self.env.close(*args, **keywords)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self, name) if hasattr(self, name) else self.env.get_wrapper_attr(name)

    def _follow_agents(self) -> None:
        base = self.env.unwrapped
        for name in ("agents", "possible_agents"):
            object.__setattr__(self, name, list(getattr(base, name)) or getattr(self, name))

    def _own_spaces(self, agent: Hashable) -> tuple[Space, Space]:
        base = self.env.unwrapped
        own = base.get_observation_space(agent), base.get_action_space(agent)
        for kind, space in zip(("observation", "action"), own, strict=True):
            if space is None:
                raise ValueError(
                    f"The env declares no {kind} space for agent {agent!r}. Set its {kind}_spaces, "
                    "or give with_agent_groups its obs_space and act_space."
                )
        return own

    def _declare_spaces(self, name: str) -> None:
        """Mirror the env's way to declare spaces: a dict by agent, a Dict, or one for all."""
        base, getter = self.env.unwrapped, getattr(self, f"get_{name}")
        if self.possible_agents:
            setattr(self, f"{name}s", {agent: getter(agent) for agent in self.possible_agents})
        joint = getattr(base, name)
        by_agent = isinstance(joint, spaces.Dict) and set(joint.spaces) & {*self.possible_agents}
        if by_agent:
            setattr(self, name, spaces.Dict([(agent, getter(agent)) for agent in joint.spaces]))
        elif joint is not None:
            setattr(self, name, getter(next(iter(self.possible_agents), None)))
