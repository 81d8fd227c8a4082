"""A call that fails the screen is copied to NumPy, goes the way of every batch, and is put back."""

from collections.abc import Callable
from typing import Any

from ...faults import KEY
from ...values.tensors import mapped, on_host, restored
from ..layouts.finals import FINAL_KEYS
from ..layouts.rsl_rl import TIME_OUTS

_READ = {f"{mark}{key}" for key in (*FINAL_KEYS, KEY) for mark in ("", "_")}
_READ |= {TIME_OUTS, "_final_info"}


class HostCopy:
    """NumPy copies of what a call returned, and of the infos that concern the guard."""

    def __init__(self, returned: Any) -> None:
        *self._values, self._own_infos = returned
        self._infos = dict(self._own_infos)  # a restart may change the env's own
        infos = {key: on_host(one) if key in _READ else one for key, one in self._infos.items()}
        self.returned = *on_host(tuple(self._values)), infos

    def put_back(
        self, checked: Any, is_intact: bool, to_device: Callable[[Any], Any], final_key: str
    ) -> Any:
        """The checked copies, in the env's own types.

        Unless the call `is_intact`, a restart may have written to any buffer that it returned.
        """
        (*copies, copied_infos), (*values, infos) = self.returned, checked
        values = restored(self._values, copies if is_intact else None, values)
        if infos is copied_infos:
            return *values, self._own_infos if is_intact else self._infos
        new = _READ & (infos.keys() - self._infos.keys())
        added = {key: mapped(to_device, infos[key]) for key in new}
        if final_key in added:
            added[final_key] = restored(values[0], None, infos[final_key])
        return *values, restored(self._infos, copied_infos, infos) | added
