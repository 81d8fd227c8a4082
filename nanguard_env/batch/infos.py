"""A Gymnasium VectorEnv's info: an array for each key, and under "_key" the rows that have it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..faults import ABSENT, KEY, mask_row
from ..libraries.gymnasium import add_info
from ..values.tensors import on_host

Infos = dict[str, Any]


def masks_in(infos: Mapping[str, Any]) -> object:
    """A mask for each row, or ABSENT for one that has none."""
    masks, present = infos.get(KEY, ABSENT), infos.get(f"_{KEY}")
    if present is None or present.all():
        return masks
    return [mask_row(masks, row) if has_one else ABSENT for row, has_one in enumerate(present)]


def info_of(infos: Mapping[str, Any], row: int) -> Infos:
    """One sub-env's info. Of the entries that do not say which rows have them, it has the mask."""
    own = {}
    for key, value in infos.items():
        if isinstance(present := infos.get(f"_{key}"), np.ndarray) and present[row]:
            own[key] = info_of(value, row) if isinstance(value, dict) else value[row]
        elif key == KEY and present is None:
            own[key] = mask_row(on_host(value), row)
    return own


class InfoEditor:
    """Changes rows in a copy of the infos."""

    def __init__(self, infos: Mapping[str, Any], size: int) -> None:
        self.infos, self._size = _copied(infos), size

    def add(self, row: int, info: Infos) -> None:
        add_info(self.infos, info, row, self._size)

    def take(self, row: int) -> Infos:
        """The row's info, which it then no longer has."""
        own = info_of(self.infos, row)
        _clear(self.infos, row)
        return own

    def set_mask(self, row: int, mask: object) -> None:
        if KEY in self.infos:
            _write(self.infos[KEY], row, mask)


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(part) for key, part in value.items()}
    return value.copy() if isinstance(value, np.ndarray | list) else value


def _clear(infos: Infos, row: int) -> None:
    for key, value in infos.items():
        if isinstance(present := infos.get(f"_{key}"), np.ndarray):
            present[row] = False
            if isinstance(value, dict):
                _clear(value, row)


def _write(masks: Any, row: int, mask: Any) -> None:
    if isinstance(masks, dict | tuple):
        for key in mask if isinstance(mask, Mapping) else range(len(mask)):
            _write(masks[key], row, mask[key])
    else:
        masks[row] = mask
