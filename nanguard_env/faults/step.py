"""Finding the faults of one transition."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from ..options import Options
from ..spaces.actions import ActionMap, action_map, unchanged, unit_action_space
from ..spaces.bounds import ObservationClip, finite_action_space, finite_observation_space
from ..values import NONE, Packed, as_numbers, pack, total_or_nan, unmasked
from .fault import Fault
from .fields import FieldCheck, field_check
from .masks import MaskCheck
from .numbers import NumbersCheck
from .scale import Scales
from .transition import ABSENT, FLAGS, Transition

_NUMBERS = frozenset({float, bool, np.float64, np.float32, np.int64, np.bool_})
_REWARD_SPACE = spaces.Box(-np.inf, np.inf, (), np.float64)


class Inspection(NamedTuple):
    """What a check found in a transition."""

    check: "StepCheck"
    raw: Transition
    filled: Transition  # after the option `fill`
    faults: list[Fault]
    observation: Packed = NONE  # a copy of the filled one
    reward: float | None = None  # if it is healthy; of a vector, the sum
    outliers: Sequence[Fault] = ()  # those to hand on. Under on_outlier="repair" they are faults

    @property
    def objectives(self) -> np.ndarray | None:
        """The filled reward, if it is a vector that fits its space."""
        return self.check.objectives_in(self.filled.reward)

    @property
    def logged_reward(self) -> float:
        """The unrepaired reward as a float, or NaN if there is none."""
        if self.reward is not None:
            return self.reward
        return math.nan if self.raw.reward is ABSENT else total_or_nan(self.raw.reward)


class StepCheck:
    """One agent's spaces and limits; with `lead`, those of a batch.

    `paid` is the space of its reward, if that may be a vector of objectives. Its only state is
    its `scales`, which it may be given to share.
    """

    def __init__(
        self,
        observed: Space,
        acted: Space,
        to_env: ActionMap,
        options: Options,
        *lead: int,
        paid: spaces.Box | None = None,
        scales: Scales | None = None,
    ) -> None:
        self.observed, self.acted = observed, acted
        self.scales = {} if scales is None else scales
        scales = None if options.on_outlier == "ignore" else self.scales
        self._hands_on_outliers = options.on_outlier == "warn"
        self.observation = field_check(observed, "observation", options, lead, scales)
        self.action = field_check(acted, "action", options, lead)
        self.reward = NumbersCheck(_REWARD_SPACE, "reward", options, lead, scales)
        self.objectives: NumbersCheck | None = None
        if paid is not None and paid.shape:
            self.objectives = NumbersCheck(paid, "reward", options, lead, scales)
        self.masks = MaskCheck(observed, acted, options.check_masks)
        self.to_env, self.fills = to_env, bool(options.fill)
        keys = observed.spaces if isinstance(observed, spaces.Dict) else ()
        self.has_goals = "achieved_goal" in keys and "desired_goal" in keys

    def screen_reward(self, reward: Any) -> float | None:
        """A reward that is surely healthy, as a float; of a vector, the sum. None means: look."""
        if type(reward) not in _NUMBERS and (type(reward) is not int or reward.bit_length() > 63):
            if (array := as_numbers(reward)) is None:
                return None
            if array.size != 1:
                is_healthy = self.objectives and self.objectives.screen(array)
                return float(array.sum(dtype=np.float64)) if is_healthy else None
            reward = array.item()
        reward = float(reward)
        return reward if abs(reward) <= self.reward.screen_limit else None

    def objectives_in(self, reward: Any) -> np.ndarray | None:
        """The reward in float64, if it is a vector that fits its space."""
        vector = None if self.objectives is None else self.objectives.shaped(reward)
        return vector if vector is not None and unmasked(reward).ndim else None

    def reward_check(self, reward: object) -> FieldCheck:
        """The check of a vector, unless this is one number, as a wrapper may have made it."""
        if self.objectives is None or self.reward.fits(reward):
            return self.reward
        return self.objectives

    def has_vectors(self, rewards: Any) -> bool:
        """For a batch: whether each row's reward is a vector of objectives."""
        return bool(self.objectives and np.ndim(rewards) > 1 and self.objectives.fits(rewards))

    def fill_reward(self, reward: object) -> object:
        """The reward with the option `fill` applied; itself, if that changes nothing."""
        return (self.objectives or self.reward).fill(reward)

    def inspect_action(
        self, action: object, step: int, agent: Hashable = None, sub_env: int | None = None
    ) -> tuple[object, Packed, list[Inspection]]:
        """The action after `fill`, a packed copy, and an inspection only if it has a fault."""
        action, sent, faults = _inspect(self.action, action)
        if not faults:
            return action, sent, []
        whose = Transition(step, action=sent, agent=agent, sub_env=sub_env)
        return action, sent, [self.blame(whose, faults)]

    def inspect(self, raw: Transition) -> Inspection:
        """Find every fault in what the env answered."""
        if raw.error is not None:
            detail = f"{type(raw.error).__name__}: {raw.error}"[:500]
            return self.blame(raw, [Fault("exception", "env", detail=detail)])
        faults = [Fault("simulator", "env", detail=raw.alarm)] if raw.alarm else []
        observation, packed, reward, pay = raw.observation, NONE, raw.reward, None
        if observation is not ABSENT:
            observation, packed, found = _inspect(self.observation, observation)
            faults += found
        if reward is not ABSENT and (pay := self.screen_reward(reward)) is None:
            reward, _, found = _inspect(self.reward_check(reward), reward)
            pay = None if found else total_or_nan(reward)
            faults += found
        outliers = [fault for fault in faults if fault.kind == "outlier"] if faults else []
        if outliers and self._hands_on_outliers:
            faults = [fault for fault in faults if fault.kind != "outlier"]
        if ended := raw.ended:  # NaN is true
            faults += [Fault("nan", name) for name in FLAGS if _is_nan(getattr(raw, name))]
        must_choose = self.masks.enabled and observation is not ABSENT and raw.acts_next
        if must_choose and not ended and not (faults and self.masks.is_spoilt_by(faults)):
            faults += self.masks.faults(observation, raw.info, raw.mask)
        is_unfilled = observation is raw.observation and reward is raw.reward
        filled = raw if is_unfilled else raw._replace(observation=observation, reward=reward)
        if outliers and not faults:
            return Inspection(self, raw, filled, [], packed, pay, _located(outliers, raw))
        return Inspection(self, raw, filled, faults and _located(faults, raw), packed, pay)

    def blame(self, raw: Transition, faults: list[Fault]) -> Inspection:
        """The inspection of a transition whose faults are known already."""
        return Inspection(self, raw, raw, _located(faults, raw))


class StandaloneCheck(StepCheck):
    """For an env that cannot take our action and observation wrappers: it has their maps too."""

    def __init__(
        self,
        observed: Space,
        acted: Space,
        options: Options,
        *lead: int,
        paid: spaces.Box | None = None,
        scales: Scales | None = None,
    ) -> None:
        finite, self.invented_bounds = finite_action_space(acted, options)
        self.declared_spaces, self.env_action_space = (observed, acted), finite
        self.action_space = unit_action_space(finite) if options.normalize_actions else finite
        self.observation_space = finite_observation_space(observed, options)
        self.clip = ObservationClip(observed, self.observation_space, options.max_magnitude)
        to_env: ActionMap = unchanged
        if not options.keeps_actions:
            to_env = action_map(finite, options.normalize_actions, lead)
        super().__init__(
            observed, self.action_space, to_env, options, *lead, paid=paid, scales=scales
        )


def _is_nan(flag: object) -> bool:
    return bool(flag != flag)


def _located(faults: list[Fault], at: Transition) -> list[Fault]:
    where: dict[str, Any] = {"step": at.step, "agent": at.agent, "sub_env": at.sub_env}
    return [dataclasses.replace(fault, **where) for fault in faults]


def _inspect(field: FieldCheck, value: object) -> tuple[object, Packed, list[Fault]]:
    """The value after `fill`, a packed copy of that, and its faults."""
    packed = field.screen(value)
    if packed is None and (filled := field.fill(value)) is not value:
        value, packed = filled, field.screen(filled)
    if packed is not None:
        return value, packed, []
    return value, pack(value), field.faults(value)
