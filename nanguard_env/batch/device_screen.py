"""The healthy step of a batch of tensors, which reads from the device once."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from ..faults import ABSENT, KEY, TensorScreen
from ..spaces import Path, arrays_in, batch_of, from_paths, get, with_array
from ..spaces.tensor_maps import TensorActions, TensorBounds
from ..values import Packed, Reader, is_array, mapped, on_host, restored, zero_if_bad
from .finals import map_finals
from .infos import Infos, masks_in
from .result import nan_rows
from .vector import VectorGuard


class ScreeningGuard(VectorGuard):
    """To spare a read, it judges the actions together with what the env makes of them."""

    _actions_sent: dict[Path, Any] = {}  # while they are not judged

    def _set_spaces(self, observation: gym.Space, action: gym.Space) -> None:
        super()._set_spaces(observation, action)
        whole, self._reader = self._whole, Reader()
        checks = whole.observation, whole.action, whole.reward
        screens = (TensorScreen(check, self.size) for check in checks)
        self._observations, self._actions, self._rewards = screens
        self._to_env = TensorActions(whole.env_action_space, self.options)
        self._clips = {path: TensorBounds(low, high) for path, low, high in whole.clip.plan}

    def _admit_tensors(self, actions: object) -> Any:
        self._actions_sent = {}
        if not (arrays := self._actions.arrays_of(actions)):  # a list, or of the wrong shape
            return restored(actions, None, super().admit(on_host(actions)))
        self._calls += 1
        copy = self._actions.ring.free
        for path, array in arrays.items():
            copy.put(path, array)
        self._sent, self._actions_sent = copy.packed, copy.arrays
        return self._to_env.map(actions, arrays)

    def _judge_actions(self) -> None:
        if self._actions_sent:
            actions = batch_of(self.check.acted, self._sent)
            _, self._sent = self._inspect_actions(actions)

    def _screened(self, returned: Any) -> Any:
        """What to hand on of a step that is surely healthy. None means: look carefully."""
        observations, rewards, *flags, infos = returned
        seen, paid = self._observations.arrays_of(observations), self._rewards.arrays_of(rewards)
        if not (seen and paid and is_array(flags[0]) and is_array(flags[-1])):
            return None
        sent, given = self._actions_sent, self._finals_in(infos)
        finals = {} if given is None else {k: v for k, v in arrays_in(given).items() if len(v)}
        masks = self._masks_in(seen, infos) if self.check.masks.enabled else None
        copied = (
            [rewards, *flags] if masks is None else [rewards, *flags, *arrays_in(masks).values()]
        )
        ends, copies = self._reader.read(
            [rewards, *sent.values(), *seen.values(), *finals.values()], copied
        )
        copy = self._observations.ring.free
        for path, array in seen.items():
            copy.put(path, array)
        ends_seen, count = ends[2 + 2 * len(sent) :], len(flags)
        if not (
            self._observations.admits(seen, ends_seen)
            and self._rewards.admits(paid, ends)
            and (not sent or self._actions.admits(sent, ends[2:]))
        ):
            return None
        ended = (copies[1] if count == 1 else np.logical_or(copies[1], copies[2])).nonzero()[0]
        may_be_nan = len(ended) and not copies[1].dtype == copies[count].dtype == bool
        if may_be_nan and (nan_rows(copies[1]) or nan_rows(copies[count])):
            return None
        if masks is not None and self._may_lack_actions(masks, list(copies[count + 1 :])):
            return None
        if finals:
            ends = ends_seen[2 * len(seen) :]
            if len(ended) and not self._observations.admits_any(finals, ends):
                return None
            if not all(map(math.isfinite, ends)):  # the env has left those of an earlier step
                returned = *returned[:-1], {**infos, self.final_key: mapped(zero_if_bad, given)}
        self._accept(self._fresh_after(ended.tolist()), copy.packed, copies[0])
        return self._clipped(returned) if self._clips else returned

    def _accept(self, fresh: list[int], seen: Packed, rewards: np.ndarray) -> None:
        self._count_step(fresh)
        kept = 1
        if self._journal is not None:
            paid = ("array", rewards.dtype.str, rewards.shape), rewards.tobytes()
            kept = self._journal.add(self._sent, seen, paid)
        self._observations.ring.keep(kept)
        if self._actions_sent:
            self._actions.ring.keep(kept)
        self._returns.accept(rewards)
        self._states.clear()
        self._move_on(fresh, seen)

    def _masks_in(self, arrays: dict[Path, Any], infos: Infos) -> tuple[Any, ...]:
        observed = {path: array for path, array in arrays.items() if KEY in path}
        asked = self.call(self._ask_masks) if self._ask_masks else ABSENT
        in_infos = {key: infos[key] for key in (KEY, f"_{KEY}") if key in infos}
        return from_paths(self._space, observed), in_infos, asked

    def _may_lack_actions(self, masks: tuple[Any, ...], copies: list[np.ndarray]) -> bool:
        observed, in_infos, asked = mapped(lambda _: copies.pop(0), masks)
        asked = asked if asked is ABSENT else list(asked)
        return bool(self.check.masks.suspects(observed, masks_in(in_infos), asked))

    def _clipped(self, returned: Any) -> Any:
        observations, *rest, infos = returned
        if (given := self._finals_in(infos)) is not None:
            infos = {**infos, self.final_key: map_finals(self._space, given, self._clip)}
        for path in self._clips:
            observations = with_array(observations, path, self._clip(path, get(observations, path)))
        return observations, *rest, infos

    def _clip(self, path: Path, array: Any) -> Any:
        return self._clips[path].clip(array) if path in self._clips else array
