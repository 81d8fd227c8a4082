"""The guard works in NumPy. An env that works in tensors, and its trainer, still get tensors."""

import sys
from collections.abc import Hashable
from typing import Any

import gymnasium as gym
import numpy as np

from ..faults import ABSENT, Transition
from ..spaces import ActionMap, Rescale
from ..stack import layers
from ..values.tensors import arrays_in, beside, has_tensors, is_tensor, is_torch, mapped, restored


class OwnTypes:
    """What one env's values have been made of."""

    def __init__(self, env: object) -> None:
        # By agent, tensors like those of its first observation and reward, or else None.
        self._observations: dict[Hashable, Any] = {}
        self._rewards: dict[Hashable, Any] = {}
        # What such a wrapper shows says nothing of what the env beneath it takes.
        self._is_converted = any(isinstance(one, gym.ObservationWrapper) for one in layers(env))
        self.has_sent_tensors = False

    def see(self, raw: Transition) -> None:
        """Note a healthy transition."""
        for known, value in ((self._observations, raw.observation), (self._rewards, raw.reward)):
            if raw.agent not in known and value is not ABSENT:
                known[raw.agent] = mapped(_blank, value) if has_tensors(value) else None

    def action(self, sent: Any, for_env: object, to_env: ActionMap) -> object:
        """What `to_env` has made, as the tensors that were sent, if the env may need those."""
        is_elsewhere = any(is_torch(one) and not one.is_cpu for one in arrays_in(sent).values())
        if not is_elsewhere and (self._is_converted or self._model() is None):
            return for_env
        self.has_sent_tensors = True
        for_env = restored(sent, None, for_env)
        if is_torch(sent) and sent.requires_grad and for_env is not sent:
            return _with_gradient(sent, for_env, to_env)
        return for_env

    def repaired(self, transition: Transition) -> Transition:
        """The repair, in the env's own types."""
        observation, reward = transition.observation, transition.reward
        seen, paid = self._observations.get(transition.agent), self._rewards.get(transition.agent)
        if seen is not None and observation is not ABSENT:
            observation = restored(seen, None, observation)
        if paid is not None and is_tensor(paid) and reward is not ABSENT:
            reward = restored(paid, None, np.array(reward, ndmin=paid.ndim))
        return transition._replace(observation=observation, reward=reward)

    def as_tensors(self, action: object) -> object:
        """A recorded action, for an env that was sent tensors."""
        model = self._model()
        model = sys.modules["torch"].zeros(0) if model is None else model
        return mapped(lambda array: beside(model, array), action)

    def _model(self) -> Any:
        return next(filter(is_tensor, arrays_in(self._observations).values()), None)


def _with_gradient(sent: Any, for_env: Any, to_env: ActionMap) -> Any:
    """The same values, for a differentiable env. An element that was clipped has no slope."""
    sent = sent.reshape(for_env.shape)
    slope = for_env == sent
    if isinstance(to_env, Rescale):
        slope = (sent.abs() <= 1) * sent.new_tensor(to_env.half_range)
    return for_env + (sent - sent.detach()) * slope


def _blank(array: Any) -> Any:
    """One 0, with its library, device, dtype and number of axes."""
    zero = np.zeros((1,) * array.ndim, np.float32)
    return beside(array, zero, array.dtype) if is_tensor(array) else zero
