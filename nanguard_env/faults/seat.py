"""One agent's place at an env, and what it got from one call."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..spaces.fields import replace
from ..spaces.frozen import NONE, Frozen, freeze, thaw
from .fault import Fault
from .inspectors import Inspector, inspector, reward_inspector
from .masks import (
    KEY,
    NO_MASK,
    MaskRule,
    all_legal,
    info_mask,
    is_maskable,
    masks_in,
    observed_mask,
)
from .numbers import number_or_nan
from .options import Options

ABSENT: Any = object()
"""No value is due: the reward of a reset, or the observation of an agent whose turn it is not."""


class Seat:
    """The inspectors for one agent's spaces, and its state in the current episode."""

    def __init__(
        self, observation_space: Space, action_space: Space, options: Options, agent: Any = None
    ) -> None:
        self.agent = agent
        self.sub_env: int | None = None
        self.observations = inspector(observation_space, "observation", options)
        self.actions = inspector(action_space, "action", options)
        self.rewards = reward_inspector(options)
        self.to_env: Callable[[Any], Any] | None = None
        """Maps the policy's action to the env's, for the record."""
        checks_masks = options.check_masks and is_maskable(action_space)
        self.mask_rule = MaskRule(action_space) if checks_masks else None
        self.observed_masks = masks_in(observation_space, action_space) if checks_masks else []
        self.has_goals = isinstance(observation_space, spaces.Dict) and {
            "achieved_goal",
            "desired_goal",
        } <= set(observation_space.spaces)
        self.begin_episode()

    def begin_episode(self) -> None:
        self.last_good: Frozen | None = None
        self.streak = 0
        self.running_return = 0.0

    def fallback(self) -> Any:
        """The last good observation, or failing that some value of the space."""
        return self.observations.blank() if self.last_good is None else thaw(self.last_good)

    def mask_faults(self, observation: Any, info: Any, asked: Any) -> list[Fault]:
        """Faults in the masks on offer. `asked` is what `action_masks()` returned."""
        rule = self.mask_rule
        if rule is None:
            return []
        if asked is not NO_MASK and (found := rule.faults(asked, exact_size=True)):
            return found
        for _, path, own_rule in self.observed_masks:
            mask = observed_mask(observation, path)
            if mask is not NO_MASK and (found := own_rule.faults(mask)):
                return found
        mask = info_mask(info)
        return [] if mask is NO_MASK else rule.faults(mask)


@dataclasses.dataclass
class Turn:
    """What one seat got from one step or reset. `examine` and `repair` change it in place."""

    seat: Seat
    step: int
    observation: Any = ABSENT
    reward: Any = ABSENT
    terminated: Any = False
    truncated: Any = False
    info: Any = dataclasses.field(default_factory=dict)
    action: Frozen = NONE
    mask: Any = NO_MASK
    acts_next: bool = True
    faults: list[Fault] = dataclasses.field(default_factory=list)
    seen: Frozen = NONE
    """The observation after `fill`, before any repair."""
    pay: float | None = None
    """The reward as a float, if it is healthy."""

    def __post_init__(self) -> None:
        self._raw = self.observation, self.reward

    @property
    def raw(self) -> tuple[Any, Any]:
        """The observation and reward as the env returned them."""
        observation, reward = (None if value is ABSENT else value for value in self._raw)
        return observation, reward

    @property
    def ended(self) -> bool:
        return bool(self.terminated or self.truncated)

    @property
    def logged_reward(self) -> float:
        """The unrepaired reward as a float, or NaN if it is none."""
        if self.pay is not None:
            return self.pay
        return math.nan if self.reward is ABSENT else number_or_nan(self._raw[1])

    def add(self, faults: list[Fault]) -> None:
        for fault in faults:
            who = {"agent": self.seat.agent, "sub_env": self.seat.sub_env}
            self.faults.append(dataclasses.replace(fault, step=self.step, **who))

    def examine(self) -> None:
        seat = self.seat
        if self.observation is not ABSENT:
            self.observation, self.seen, found = examine(seat.observations, self.observation)
            self.add(found)
        if self.reward is not ABSENT:
            self.reward, _, found = examine(seat.rewards, self.reward)
            self.pay = None if found else float(np.asarray(self.reward).item())
            self.add(found)
        if self.observation is not ABSENT and self.acts_next and not self._mask_field_is_bad():
            self.add([] if self.ended else seat.mask_faults(self.observation, self.info, self.mask))

    def can_be_bridged(self) -> bool:
        """A stale mask allows illegal moves, and HER would relabel a frozen goal as a success."""
        seat = self.seat
        fields = {fault.field.partition(".")[0] for fault in self.faults}
        if seat.has_goals or fields & {"env", KEY} or self._mask_field_is_bad():
            return False
        return seat.last_good is not None or "observation" not in fields

    def repair(self, reward: float) -> None:
        """Make the turn safe to hand on. It pays `reward`, or its own if that is lower."""
        seat = self.seat
        if self.observation is not ABSENT:
            self.observation = seat.observations.repair(self.observation, seat.fallback())
            if any(fault.field == KEY for fault in self.faults):
                self._lift_bad_masks()
            seat.last_good = freeze(self.observation)
        if self.reward is not ABSENT:
            self.reward = reward if self.pay is None else min(reward, self.pay)

    def _mask_field_is_bad(self) -> bool:
        return bool(self.faults) and any(
            f"{name}.".startswith(f"{fault.field}.")
            for name, _, _ in self.seat.observed_masks
            for fault in self.faults
        )

    def _lift_bad_masks(self) -> None:
        for _, path, rule in self.seat.observed_masks:
            mask = observed_mask(self.observation, path)
            if rule.faults(mask):
                self.observation = replace(self.observation, path, all_legal(mask))
        mask = info_mask(self.info)
        if mask is not NO_MASK and self.seat.mask_rule and self.seat.mask_rule.faults(mask):
            self.info = {**self.info, KEY: all_legal(mask)}


def examine(inspector: Inspector, value: Any) -> tuple[Any, Frozen, list[Fault]]:
    """The value after `fill`, a frozen copy of that, and its faults."""
    frozen = inspector.screen(value)
    if frozen is None and (filled := inspector.fill(value)) is not value:
        value, frozen = filled, inspector.screen(filled)
    if frozen is not None:
        return value, frozen, []
    return value, freeze(value), inspector.faults(value)
