"""Envs on the old package gym, as Gymnasium envs. shimmy translates, as it does for SB3."""

import inspect
import warnings
from typing import Any

import gymnasium as gym

from ..transparent import Transparent

try:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it registers ids, which may be there already
        from shimmy import GymV21CompatibilityV0, GymV26CompatibilityV0
except ImportError as error:
    raise ImportError(
        "This env is written for the old package gym, and needs shimmy to run under Gymnasium: "
        "pip install shimmy"
    ) from error


class _Shim(Transparent):
    def __init__(self, env: object) -> None:
        super().__init__(env=env)  # type: ignore[call-arg]
        self.spec = None  # Gymnasium's wrappers cannot extend an old one
        self._become_transparent()

    def _beneath(self) -> object:
        return self.gym_env


class FromGym26(_Shim, GymV26CompatibilityV0):
    """For an env whose `reset` takes a seed, and whose `step` returns five values."""


class FromGym21(_Shim, GymV21CompatibilityV0):
    """For an env whose `reset` takes nothing, and whose `step` returns four values."""

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if seed is not None and not hasattr(self.gym_env, "seed"):  # gym 0.26 has no default
            self.gym_env.np_random, _ = gym.utils.seeding.np_random(seed)
            seed = None
        return super().reset(seed, options)


def from_old_gym(env: Any) -> gym.Env:
    """The env, behind the shim for its version of the API."""
    takes_seed = "seed" in inspect.signature(env.unwrapped.reset).parameters
    return (FromGym26 if takes_seed else FromGym21)(env)
