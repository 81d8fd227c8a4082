"""The adapter for Isaac Lab's and mjlab's envs, and for an rsl_rl VecEnv."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector.utils import batch_space

from ..batch.guard import BatchGuard
from ..batch.layouts.rsl_rl import RslLayout
from ..batch.restarts import Restarts, by_indices, with_info
from ..batch.tensors.screen import TensorScreen
from ..capture import significant_wrappers
from ..options import Options
from ..spaces import require_known_fields
from ..stack import innermost, is_rsl, outermost, takes_keyword
from ..transparent import Transparent
from ..values import NONE
from ..values.tensors import on_host
from .batches import batch_limits, with_own_scale
from .refusals import OLD_RSL
from .simulator_spaces import action_space, observation_space, observation_terms
from .time_outs import with_time_outs


def guard_simulator(env: Any, options: Options) -> "GuardSimulator":
    """The guarded env is a Gymnasium Env if the bare one is."""
    return (GuardGymSimulator if isinstance(env, gym.Env) else GuardSimulator)(env, options)


class GuardSimulator(Transparent):
    """It returns what the env does: four values from a step, or five."""

    def __init__(self, env: Any, options: Options) -> None:
        self.env, self._size = env, outermost(env, "num_envs")
        declared, actions = observation_space(env), action_space(env, options)
        if declared is not None:
            require_known_fields(options, [declared], [actions])
        options = with_own_scale(options)
        spaces = gym.spaces.Dict() if declared is None else declared, actions
        resets_itself = getattr(outermost(env, "cfg"), "auto_reset", True)
        layout = RslLayout("SameStep" if resets_itself else "Disabled")
        screen = TensorScreen(layout, trusts_spaces=False)
        restarts, terms = self._restarts(screen, resets_itself), observation_terms(env)
        guard = BatchGuard(env, options, spaces, screen, layout, restarts, batch_limits(env), terms)
        self._guard = guard
        if options.action_bounds != "auto" and not options.keeps_actions:
            self.single_action_space = guard.check.action_space
            self.action_space = batch_space(guard.check.action_space, self._size)
        self._become_transparent()

    def step(self, actions: object, **kwargs: object) -> Any:
        guard = self._guard
        return guard.step(guard.call(self.env.step, guard.admit(actions), **kwargs))

    # These are properties so that it lacks what the env lacks.

    @property
    def reset(self) -> Callable[..., Any]:
        return functools.partial(self._checked_reset, self.env.reset)

    @property
    def render(self) -> Callable[..., Any]:
        return self.env.render

    @property
    def get_observations(self) -> Callable[..., Any]:
        return functools.partial(self._checked_look, self.env.get_observations)

    def close(self) -> None:
        self._guard.close()
        if hasattr(self.env, "close"):
            self.env.close()

    def _checked_reset(self, reset: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        given = dict(zip(inspect.signature(reset).parameters, args, strict=False)) | kwargs
        rows, chosen = np.arange(self._size), on_host(given.get("env_ids"))
        if chosen is not None:
            rows = rows[
                chosen if isinstance(chosen, slice | np.ndarray) else list(map(int, chosen))
            ]
        return self._checked(self._guard.call(reset, *args, **kwargs), rows.ravel().tolist())

    def _checked_look(self, look: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        rows = list(range(self._size)) if self._guard.last_good is NONE else []
        return self._checked(self._guard.call(look, *args, **kwargs), rows)

    def _checked(self, returned: Any, rows: list[int]) -> Any:
        observations, extras = with_info(self._guard.check.observed, returned)
        if observations is None:  # rsl_rl does not say what a reset returns
            return returned
        if is_rsl(self.env) and "observations" in (extras or ()):  # the critic's would go unchecked
            raise TypeError(OLD_RSL)
        checked, told = self._guard.reset(observations, extras or {}, rows)
        return checked if observations is returned else (checked, None if extras is None else told)

    def _restarts(self, screen: TensorScreen, resets_itself: bool) -> Restarts:
        """A time-out comes first, since Isaac Lab's reset moves on the history of every row."""
        resets_rows = takes_keyword(getattr(self._reset_owner(), "reset", None), "env_ids")
        restarts = Restarts(by_indices(self._reset_rows, screen) if resets_rows else None)
        return with_time_outs(restarts, self.env) if resets_itself else restarts

    def _reset_owner(self) -> Any:
        return self.env if significant_wrappers(self.env) else innermost(self.env)

    def _reset_rows(self, rows: Any) -> object:
        returned = self._reset_owner().reset(env_ids=rows)
        return self.env.get_observations() if returned is None else returned


class GuardGymSimulator(GuardSimulator, gym.Wrapper):  # type: ignore[misc]
    """The adapter for a simulator that Gymnasium's wrappers take."""

    def __init__(self, env: Any, options: Options) -> None:
        gym.Wrapper.__init__(self, env)
        super().__init__(env, options)
