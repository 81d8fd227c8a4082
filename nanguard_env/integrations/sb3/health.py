"""Three ways in which an SB3 run fails without a crash. Nothing here draws from a generator."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs

from ...faults import Fault
from ...learner.evidence import NORMALISE, sizes
from ...learner.guard import at_bounds
from .data import data_of, thinned

RAW = 1e3  # the median size from which a feature is suspect. HumanoidStandup's reach 400
MARGIN = 10  # by which a value or ent_coef must pass what the rewards explain
_SAMPLES, _MIN_UPDATES = 128, 100
_LOG_PROB = 10  # more than a healthy policy has for each element of an action


class Health:
    """Reviews a model between a rollout and an update."""

    def __init__(self, model: Any) -> None:
        self._model, self._reward = model, 1.0  # the largest so far
        self._seen: Any = None
        self._first_value: float | None = None
        self._first_ent_coef = self._ent_coef()

    def problems(self, update: int) -> Iterator[tuple[Fault, str]]:
        """Each with its advice."""
        if not (data := data_of(self._model)):
            return
        # A2C's rollout is 5 steps, which one hard landing can fill.
        seen = self._seen = thinned(data["observation"], _SAMPLES, self._seen)
        self._reward = max(self._reward, float(np.abs(data["reward"]).max()))
        raw = self._raw_feature(seen)
        found = {"ent_coef": self._runaway_ent_coef(raw), "value": self._runaway_values(seen, raw)}
        if raw and update >= _MIN_UPDATES:
            found["output.pinned"] = self._pinned(seen, raw)
        for field, problem in found.items():
            if problem:
                yield Fault("magnitude", field, detail=problem[0], step=update), problem[1]

    def _raw_feature(self, seen: Any) -> str | None:
        """A sentence on the largest, if it is still large after the features extractor."""
        size, name = max(sizes(seen, "observation", np.median), default=(0.0, ""))
        if size < RAW:
            return None
        policy = self._model.policy
        owners = (one for one in policy.modules() if getattr(one, "features_extractor", None))
        inputs = preprocess_obs(
            self._tensor(seen), policy.observation_space, policy.normalize_images
        )
        features = next(owners).features_extractor(inputs)
        if features.abs().median(dim=0).values.max() < RAW / MARGIN:
            return None
        return f"{name} is about {size:.3g} in size as the network sees it."

    def _pinned(self, seen: Any, raw: str) -> tuple[str, str] | None:
        if not isinstance(self._model.action_space, spaces.Box):
            return None
        before, after = map(self._share_at_bounds, (seen, _standardised(seen)))
        if not (freed := (before > 0.99) & (after < 0.5)).any():
            return None
        return (
            f"a raw feature pins action[{freed.argmax()}] at a bound",
            f"{raw} With such features standardised, the same policy leaves the bound. {NORMALISE}",
        )

    def _runaway_values(self, seen: Any, raw: str | None) -> tuple[str, str] | None:
        model, value = self._model, self._largest_value(seen)
        self._first_value = value if self._first_value is None else self._first_value
        horizon = 1 / max(1 - model.gamma, 1 / max(model.num_timesteps, 1))
        if model.gamma > 1:
            cause = "A gamma above 1 makes them grow without bound."
        elif raw:
            cause = f"{raw} {NORMALISE}"
        else:
            cause = (
                "They are feeding on their own errors. Try slower updates of any target network, "
                "smaller steps, or a lower gamma."
            )
        bonus = self._ent_coef() * _LOG_PROB * math.prod(model.action_space.shape)
        most = (self._reward + bonus) * horizon
        if not value > MARGIN * max(most, self._first_value):
            return None
        return (
            f"the value estimates have grown to {value:.3g}, where the rewards so far and "
            f"gamma={model.gamma:g} explain at most {most:.3g},",
            cause,
        )

    def _runaway_ent_coef(self, raw: str | None) -> tuple[str, str] | None:
        model, now, first = self._model, self._ent_coef(), self._first_ent_coef
        if not now > MARGIN * max(first, self._reward):
            return None
        most = math.prod(model.action_space.shape) * math.log(2)
        if model.target_entropy >= 0.98 * most:  # a squashed Gaussian falls just short of uniform
            cause = (
                f"No policy reaches target_entropy={model.target_entropy:g}: uniform actions have "
                f"{most:.3g}. Lower it."
            )
        elif raw:
            cause = f"{raw} {NORMALISE}"
        else:
            cause = "The policy's entropy stays under its target. Try a fixed ent_coef."
        return f"the automatic ent_coef has run away from {first:.3g} to {now:.3g}", cause

    def _ent_coef(self) -> float:
        """That of SAC and its relatives, whose values hold the entropy."""
        if getattr(self._model, "log_ent_coef", None) is not None:
            return self._model.log_ent_coef.exp().item()
        return float(getattr(self._model, "ent_coef_tensor", 0.0))

    def _largest_value(self, seen: Any) -> float:
        model, policy = self._model, self._model.policy
        if not hasattr(model, "replay_buffer"):
            return float(np.abs(model.rollout_buffer.values).max())
        inputs = self._tensor(seen)
        if hasattr(policy, "critic"):
            actions = policy(inputs, deterministic=True)
            values = policy.critic(inputs, actions)
        else:
            values = (policy.q_net if hasattr(policy, "q_net") else policy.quantile_net)(inputs)
        return torch.stack(list(values)).abs().max().item()

    def _share_at_bounds(self, seen: Any) -> np.ndarray:
        actions, _ = self._model.policy.predict(seen, deterministic=True)
        space = self._model.action_space
        return at_bounds(actions, space.low, space.high).mean(axis=0).ravel()

    def _tensor(self, seen: Any) -> Any:
        return self._model.policy.obs_to_tensor(seen)[0]


def _standardised(seen: Any) -> Any:
    if isinstance(seen, dict):
        return {key: _standardised(one) for key, one in seen.items()}
    is_raw = np.median(np.abs(seen), axis=0) >= RAW / MARGIN
    if seen.itemsize == 1 or not is_raw.any():
        return seen
    return np.where(is_raw, (seen - seen.mean(axis=0)) / np.maximum(seen.std(axis=0), 1), seen)
