"""The guard for a batch whose values may be tensors.

A step that fails the screen is copied to NumPy, goes the way of every batch, and is put back.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..faults import KEY, Fault
from ..origin import Origin
from ..origin.live import LiveTrace
from ..spaces import arrays_in, require_known_fields, walk
from ..spaces.seen import space_of
from ..values import (
    NONE,
    beside,
    is_tensor,
    is_torch,
    mapped,
    on_host,
    restored,
)
from .device_screen import ScreeningGuard
from .dones import TIME_OUTS, step_with_dones
from .finals import FINAL_KEYS
from .infos import Infos

_READ = {TIME_OUTS, *(f"{mark}{key}" for key in (*FINAL_KEYS, KEY) for mark in ("", "_"))}


class DeviceGuard(ScreeningGuard):
    """Whether the values are tensors is known at the first observation."""

    is_simulator = False  # so its first observation says what its space is
    _has_adopted = False
    trace: LiveTrace | None = None
    _model: Any = None  # an empty tensor like the batch's, once it has shown one

    def to_device(self, array: np.ndarray) -> Any:
        return array if self._model is None else beside(self._model, array)

    def has_observed(self) -> bool:
        """Whether it has handed on an observation."""
        return self._last_good is not NONE

    def admit(self, actions: object) -> Any:
        if self._model is None and not self.is_simulator:
            return super().admit(actions)
        return self._admit_tensors(actions)

    def call(self, method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        if self.trace is not None and self.trace.is_on:
            return self.trace.call(super().call, method, *args, **kwargs)
        return super().call(method, *args, **kwargs)

    def reset(self, observations: Any, infos: Infos, rows: list[int]) -> tuple[Any, Infos]:
        if self._is_restarting:  # the user's function has called the guarded env
            return observations, infos
        self._find_model(observations)
        on_numpy = super().reset
        if self._model is None and not self.is_simulator:
            return on_numpy(observations, infos, rows)
        return self._carefully(lambda host: on_numpy(host[0], host[1], rows), (observations, infos))

    def step(self, returned: Any) -> Any:
        if self._model is None:
            if self._last_good is NONE:
                self._find_model(returned[0])
            if self._model is None and not self.is_simulator:
                return super().step(returned)
        may_be_healthy = self._has_adopted and not (self._ending or self._alarms)
        if may_be_healthy and (healthy := self._screened(returned)):
            return healthy
        self._judge_actions()
        on_numpy = super().step
        if len(returned) == 4:
            return self._carefully(lambda host: step_with_dones(on_numpy, host), returned)
        return self._carefully(on_numpy, returned)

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
        is_intact = faults == self._counts["faults"]
        values = restored(values, list(copies) if is_intact else None, checked)
        if told is copied_infos:
            return *values, returned[-1] if is_intact else infos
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
                self.trace = LiveTrace(self.size, self._add_origin)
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
