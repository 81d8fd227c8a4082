"""PettingZoo's envs answer through their attributes too, so in place a repair is written there."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

from ..core.guard import guard_of
from ..stack import is_a


def with_write_back(methods: dict[str, Callable[..., Any]], adapter: Any) -> dict[str, Any]:
    """The adapter's methods, for callers that read the env and not the adapter."""
    if is_a(adapter, "pettingzoo", "AECEnv"):
        turns = _Turns(adapter)
        return methods | {"reset": turns.reset, "step": turns.step, "observe": turns.observe}
    if is_a(adapter, "pettingzoo", "ParallelEnv"):
        return methods | {"step": functools.partial(_step_all, adapter)}
    return methods


def _step_all(adapter: Any, *args: Any, **keywords: Any) -> Any:
    results = adapter.step(*args, **keywords)
    if adapter.is_cut:
        with contextlib.suppress(AttributeError):  # the truncations say so too
            adapter.env.agents = []
    return results


class _Turns:
    def __init__(self, adapter: Any) -> None:
        self._adapter, self._guard = adapter, guard_of(adapter)

    def reset(self, *args: Any, **keywords: Any) -> None:
        self._adapter.reset(*args, **keywords)
        self._write_back()

    def step(self, *args: Any, **keywords: Any) -> None:
        self._adapter.read_env()  # which a wrapper may have changed
        self._adapter.step(*args, **keywords)
        self._write_back()

    def observe(self, agent: Hashable) -> Any:
        """An env may answer each time with other noise, so a healthy answer serves only once."""
        observation = self._adapter.observe(agent)
        if not self._guard.fault_count:
            self._adapter.forget_observation(agent)
        return observation

    def _write_back(self) -> None:
        if self._guard.fault_count or self._guard.options.fill:
            self._adapter.write_env()
