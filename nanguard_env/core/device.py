"""The guard for a batch whose values may be tensors.

A healthy step reads from the device once. Any other is copied to NumPy, goes the way of every
batch, and is put back.
"""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from ..checks import ABSENT, KEY, Fault, TensorScreen
from ..incidents import Origin
from ..spaces import Path, arrays_in, from_paths, get, require_known_fields, walk, with_array
from ..spaces.seen import space_of
from ..spaces.tensor_maps import TensorActions, TensorBounds
from ..values import (
    NONE,
    beside,
    copy_of,
    hold,
    is_array,
    is_tensor,
    is_torch,
    mapped,
    on_host,
    pack,
    read,
    restored,
    zero_if_bad,
)
from .batch_result import ended_rows, nan_rows
from .dones import TIME_OUTS, step_with_dones
from .finals import FINAL_KEYS, map_finals
from .infos import Infos, masks_in
from .live_trace import LiveTrace
from .vector import VectorGuard

_READ = {TIME_OUTS, *(f"{mark}{key}" for key in (*FINAL_KEYS, KEY) for mark in ("", "_"))}


class DeviceGuard(VectorGuard):
    """Whether the values are tensors is known at the first observation."""

    is_simulator = False  # so its first observation says what its space is
    _has_adopted = False
    trace: LiveTrace | None = None
    _model: Any = None  # an empty tensor like the batch's, once it has shown one
    _unjudged: tuple[Any, dict[Path, Any]] | None = None  # the actions, and their arrays

    def _set_spaces(self, observation: gym.Space, action: gym.Space) -> None:
        super()._set_spaces(observation, action)
        whole = self._whole
        self._observations, self._actions = map(TensorScreen, (whole.observation, whole.action))
        self._to_env = TensorActions(whole.env_action_space, self.options)
        self._clips = {path: TensorBounds(low, high) for path, low, high in whole.clip.plan}

    def to_device(self, array: np.ndarray) -> Any:
        """The array in the batch's library, and on its device."""
        return array if self._model is None else beside(self._model, array)

    def has_observed(self) -> bool:
        """Whether it has handed on an observation."""
        return self._last_good is not NONE

    def admit(self, actions: object) -> Any:
        self._unjudged = None
        if self._model is None and not self.is_simulator:
            return super().admit(actions)
        arrays = arrays_in(actions)
        if not self._actions.fits(arrays):  # a list, or a fault that the shapes alone can show
            return restored(actions, None, super().admit(on_host(actions)))
        self._calls += 1
        kept, admitted = {}, actions
        for path, array in arrays.items():
            for_env, kept[path] = self._to_env(path, array)
            admitted = with_array(admitted, path, for_env)
        self._sent, self._unjudged = hold(kept), (actions, arrays)
        return admitted

    def call(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        if self.trace is not None and self.trace.is_on:
            return self.trace.call(super().call, method, *args, **kwargs)
        return super().call(method, *args, **kwargs)

    def reset(self, observations: Any, infos: Infos, rows: list[int]) -> tuple[Any, Infos]:
        self._find_model(observations)
        if self._model is None and not self.is_simulator:
            return super().reset(observations, infos, rows)
        return self._carefully(
            lambda host: VectorGuard.reset(self, host[0], host[1], rows), (observations, infos)
        )

    def step(self, returned: Any) -> Any:
        if self._model is None:
            if self._last_good is NONE:
                self._find_model(returned[0])
            if self._model is None and not self.is_simulator:
                return super().step(returned)
        if (healthy := self._screened(returned)) is not None:
            return healthy
        if self._unjudged is not None:
            _, self._sent = self._inspect_actions(on_host(self._unjudged[0]))
        if len(returned) == 4:
            return self._carefully(lambda host: step_with_dones(self._step_on_host, host), returned)
        return self._carefully(self._step_on_host, returned)

    def _step_on_host(self, returned: Any) -> Any:
        return super().step(returned)

    def _screened(self, returned: Any) -> Any:
        """What to hand on of a step that is surely healthy. None means: look carefully."""
        observations, rewards, *flags, infos = returned
        arrays, check = arrays_in(observations), self._whole
        if self._ending or self._alarms or not self._observations.fits(arrays):
            return None
        if not (
            self._has_adopted and is_array(rewards) and check.reward.has_room_for(rewards.shape)
        ):
            return None
        given, acted = self._finals_in(infos), self._unjudged[1] if self._unjudged else {}
        finals = {} if given is None else {k: v for k, v in arrays_in(given).items() if len(v)}
        masks = self._masks_in(arrays, infos) if check.masks.enabled else None
        offered = {} if masks is None else arrays_in(masks)
        kept = {path: copy_of(array) for path, array in arrays.items()}
        measured = [*arrays.values(), *acted.values(), *finals.values(), rewards]
        sizes, (paid, *copies) = read(measured, [rewards, *flags, *offered.values()])
        ended = ended_rows(copies[0], copies[len(flags) - 1])
        if not (
            self._observations.admits(arrays, sizes)
            and self._actions.admits(acted, sizes[len(arrays) :])
            and check.reward.admits(sizes[-1])
        ) or (ended and any(map(nan_rows, copies[: len(flags)]))):
            return None
        if masks is not None and self._may_lack_actions(masks, copies[len(flags) :]):
            return None
        if finals:
            sizes = sizes[len(arrays) + len(acted) : -1]
            if ended and not self._observations.admits(finals, sizes):
                return None
            if not np.isfinite(sizes).all():  # the env has left an earlier step's
                infos = {**infos, self.final_key: mapped(zero_if_bad, given)}
                returned = observations, rewards, *flags, infos
        self._accept(self._fresh_after(ended), hold(kept), paid)
        return self._clipped(returned) if self._clips else returned

    def _masks_in(self, arrays: dict[Path, Any], infos: Infos) -> tuple[Any, ...]:
        observed = {path: array for path, array in arrays.items() if KEY in path}
        asked = self.call(self._ask_masks) if self._ask_masks else ABSENT
        in_infos = {key: infos[key] for key in (KEY, f"_{KEY}") if key in infos}
        return from_paths(self._space, observed), in_infos, asked

    def _may_lack_actions(self, masks: tuple[Any, ...], copies: list[np.ndarray]) -> bool:
        observed, in_infos, asked = mapped(lambda _: copies.pop(0), masks)
        asked = asked if asked is ABSENT else list(asked)
        return bool(self.check.masks.suspects(observed, masks_in(in_infos), asked))

    def _accept(self, fresh: list[int], seen: Any, rewards: np.ndarray) -> None:
        self._steps += self.size - len(fresh) * (self.restarts.mode == "NextStep")
        self._episodes, self._starting = self._episodes + self._starting, 0
        if self._journal is not None:
            self._journal.add(self._sent, seen, pack(rewards))
        self._returns.accept(rewards)
        self._states.clear()
        self._move_on(fresh, seen)

    def _clipped(self, returned: Any) -> Any:
        observations, *rest, infos = returned
        if (given := self._finals_in(infos)) is not None:
            infos = {**infos, self.final_key: map_finals(self._space, given, self._clip)}
        for path in self._clips:
            observations = with_array(observations, path, self._clip(path, get(observations, path)))
        return observations, *rest, infos

    def _clip(self, path: Path, array: Any) -> Any:
        return self._clips[path].clip(array) if path in self._clips else array

    def _carefully(self, check: Callable[[Any], Any], returned: Any) -> Any:
        """Have `check` look at NumPy copies of the values, and of the infos that concern it."""
        *values, infos = returned
        infos, copies = dict(infos), on_host(tuple(values))  # a restart may change the env's own
        copied_infos = {key: on_host(v) if key in _READ else v for key, v in infos.items()}
        self._adopt(copies[0])
        if self.trace is not None:
            self.trace.show(self._by_field(values, self._finals_in(infos)))
        faults = self._counts["faults"]
        *checked, told = check((*copies, copied_infos))
        # After a fault, a restart may have written to any buffer that the env returned.
        values = restored(
            values, list(copies) if faults == self._counts["faults"] else None, checked
        )
        if told is copied_infos:
            return *values, returned[-1] if faults == self._counts["faults"] else infos
        added = {
            key: mapped(self.to_device, told[key]) for key in _READ & told.keys() - infos.keys()
        }
        if self.final_key in added:
            added[self.final_key] = restored(values[0], None, told[self.final_key])
        return *values, restored(infos, copied_infos, told) | added

    def _adopt(self, observations: Any) -> None:
        """Check the fields that the batch returns, whether or not it declares them."""
        is_binding = self._has_adopted or not self.is_simulator
        space = space_of(observations, self.size, self._space, is_binding)
        if space is not None and [*walk(space, "")] != [*walk(self._space, "")]:
            self._set_spaces(space, self.check.declared_spaces[1])
        if not is_binding:
            require_known_fields(self.options, [self._space], self.check.declared_spaces[1:])
        self._has_adopted = True

    def _find_model(self, observations: object) -> None:
        if self._model is None and (
            found := [*filter(is_tensor, arrays_in(observations).values())]
        ):
            self._model = beside(found[0], np.zeros(0, np.float32))
            if not self.is_mode_declared:
                self.restarts.mode = "SameStep"  # as every simulator of tensors has it
            if is_torch(self._model):
                self.trace = LiveTrace(self._add_origin)
                self.listen(self.trace.hear)

    def _by_field(self, values: list[Any], finals: object) -> dict[str, list[Any]]:
        last, tensors = arrays_in(finals), {"reward": values[1:2]}
        for path, array in arrays_in(values[0]).items():
            name = ".".join(map(str, ("observation", *path)))
            tensors[name] = [array, last.get(path, last.get(()))]
        return tensors

    def _add_origin(self, fault: Fault, origin: Origin) -> str:
        return self._recorder.add_origin(fault, origin) if self._recorder else ""

    def _blank_finals(self, observations: object) -> object:
        return super()._blank_finals(observations) if self._model is None else observations
