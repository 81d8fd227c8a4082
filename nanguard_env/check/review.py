"""What `check` can say from an env's spaces, and from the range of values that it saw."""

import contextlib
import dataclasses
import inspect
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..faults import Fault, Transition, element_name
from ..spaces import boxes, get, real_bounds
from ..stack import innermost, is_a, is_old_gym

HUGE_ACTION = 1e3
LARGE = 1e3  # where TD3 and SAC start to fail, with no error
_BUFFERED = 256


@dataclasses.dataclass
class Range:
    """The values that one field took on healthy steps."""

    low: float = np.inf
    high: float = -np.inf
    outside: int = 0  # the steps on which it was outside its declared space


class Ranges:
    """Collects the range of each field."""

    def __init__(self, rows: int = 1) -> None:
        self._rows = rows  # of a batch
        self.by_field: dict[str, Range] = {}
        self.largest: dict[str, str] = {}  # the element, by field
        self.strays: dict[str, str] = {}  # the first element that left its space, by field
        self.notes: dict[tuple[str, str], str] = {}  # by field and topic
        self._latest: dict[tuple[object, str], tuple[Any, np.ndarray]] = {}  # with a copy
        self._buffers: dict[object, list[tuple[str, tuple, spaces.Box, list]]] = {}

    def add(self, view: Transition, observation_space: Space) -> None:
        rows = self._rows
        if view.agent not in self._buffers:
            fields = boxes(observation_space, "observation")
            self._buffers[view.agent] = [(*field, []) for field in fields]
        for name, path, box, buffer in self._buffers[view.agent]:
            if view.observation is not None:
                value = get(view.observation, path)
                buffer.append(np.array(value).reshape(rows, *box.shape))
                self._review_reuse((view.agent, name), value, buffer[-1])
            if len(buffer) * max(rows * box.low.size // 1000, 1) >= _BUFFERED:
                self._flush(name, box, buffer)
        if view.reward is not None:
            rewards = np.asarray(view.reward, float).ravel().tolist()
            self._widen("reward", min(rewards), max(rewards))

    def finish(self) -> dict[str, Range]:
        for fields in self._buffers.values():
            for name, _, box, buffer in fields:
                self._flush(name, box, buffer)
        return dict(sorted(self.by_field.items()))

    def _flush(self, name: str, box: spaces.Box, buffer: list[np.ndarray]) -> None:
        if buffer and box.low.size:
            values = np.concatenate(buffer)
            cast = values.astype(box.dtype) if box.low.dtype.kind == "f" else values
            outside = ((cast < box.low) | (cast > box.high)).reshape(len(values), -1)
            self._widen(name, float(values.min()), float(values.max()))
            self.by_field[name].outside += int(outside.any(axis=1).sum())
            if outside.any() and name not in self.strays:
                step, flat = np.argwhere(outside)[0]
                at = np.unravel_index(flat, box.shape)
                bounds = f"[{box.low[at]:.4g}, {box.high[at]:.4g}]"
                self.strays[name] = (
                    f"{element_name(name, at)} was {values[step][at]:.4g}, not in {bounds}"
                )
            sizes = np.abs(values.astype(float)).max(axis=0)
            if sizes.max() >= max(-self.by_field[name].low, self.by_field[name].high):
                index = np.unravel_index(sizes.argmax(), sizes.shape)
                self.largest[name] = element_name(name, index)
            if box.low.dtype.kind != "f" and (fractions := values[values % 1 != 0]).size:
                self.notes[name, "fractions"] = (
                    f"{name} had fractions such as {fractions[0]:.3g}, but its space is "
                    f"{box.dtype}. Trainers cast to that, and lose them. Declare it as float32."
                )
        buffer.clear()

    def _review_reuse(self, key: tuple[object, str], value: object, copy: np.ndarray) -> None:
        earlier, as_it_was = self._latest.get(key, (None, copy))
        self._latest[key] = value, copy
        is_mutable = isinstance(earlier, np.ndarray | list)
        if is_mutable and (np.ravel(earlier) != as_it_was.ravel()).any():
            self.notes[key[1], "reuse"] = (
                f"The env reuses the buffer of {key[1]}: a later call changed one that it had "
                "returned. A trainer that keeps it, as the last of an episode or in a list, then "
                "holds the wrong one. Return a copy."
            )

    def _widen(self, name: str, low: float, high: float) -> None:
        span = self.by_field.setdefault(name, Range())
        span.low, span.high = min(span.low, low), max(span.high, high)


def review_actions(space: Space) -> list[str]:
    """Notes on what is awkward in an action space."""
    notes = []
    for name, _, box in boxes(space, "action"):
        low, high = real_bounds(box)
        bounded = np.isfinite(low) & np.isfinite(high)
        low, high = low[bounded], high[bounded]
        largest, flat = np.maximum(-low, high).max(initial=0), int((low == high).sum())
        findings = {
            "is unbounded. SB3 refuses that and RLlib diverges on it. The guard uses ±1 unless "
            "action_bounds says what the env needs.": not bounded.all(),
            f"has huge bounds (up to {largest:g}). The guard maps [-1, 1] onto them, so narrow "
            "them if the useful actions are much smaller.": largest >= HUGE_ACTION,
            "is lopsided: its bounds are not centred on 0, where a new policy starts. The guard "
            "centres it.": ((low != -high) & (low != high)).any(),
            f"has zero width (low == high) in {flat} of its elements. SAC and RescaleAction divide "
            "by that width; the guard does not.": flat,
        }
        notes += [f"{name} {finding}" for finding, holds in findings.items() if holds]
    return notes


def review_api(env: Any, faults: list[Fault]) -> list[str]:
    """Notes on a `reset` or `step` that is still as the old Gym had it."""
    base, notes = innermost(env), []
    if is_old_gym(base):  # the shim translates it
        return []
    name, takes = type(base).__name__, inspect.signature(base.reset)
    fails_at_reset = any(not fault.step for fault in faults)
    try:
        takes.bind(seed=0, options=None)
    except TypeError:
        if fails_at_reset:
            notes.append(
                f"{name}.reset has the old Gym signature. Make it `def reset(self, *, "
                "seed=None, options=None)`, and call `super().reset(seed=seed)`."
            )
    steps_as_gym = any("expected 5, got 4" in fault.detail for fault in faults)
    if fails_at_reset and not is_a(base, "pettingzoo", "AECEnv"):
        with contextlib.suppress(Exception):
            first = base.reset()
            if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
                notes.append(
                    f"{name}.reset must end with `return observation, {{}}`, not one value."
                )
            steps_as_gym |= len(base.step(base.action_space.sample())) == 4
    if steps_as_gym:
        notes.append(
            f"{name}.step returns the old Gym's four values. Make it "
            "`return observation, reward, terminated, truncated, info`."
        )
    return notes


def review_ranges(
    ranges: dict[str, Range], largest: dict[str, str], strays: dict[str, str]
) -> list[str]:
    """Notes on values that left their space, or are too large to learn from."""
    notes = []
    for name, span in ranges.items():
        if span.outside:
            steps = f"{name} was outside its declared space on {span.outside:,} steps."
            notes.append(f"{steps} On the first, {strays[name]}.")
        size = max(-span.low, span.high)
        if size >= LARGE:
            notes.append(
                f"{largest.get(name, name)} reaches {size:.3g}, a scale that harms learning "
                "without any error. Scale it down, or put a normaliser above the guard."
            )
    return notes
