"""A tracer for a batch, in which one tensor may hold each row's NaN from another line."""

import functools
import weakref
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..schedule import Allowance
from ..source import HUGE, INF, NAN, OVERFLOWING, Source
from .growth import Growth
from .tracer import Tracer, floats_in

_IS_BAD = {INF: Tensor.isinf, NAN: Tensor.isnan}


class RowTracer(Tracer):
    """It keeps a source for each row, of every tensor that has a row for each sub-env."""

    def __init__(self, allowance: Allowance, size: int, limit: float) -> None:
        super().__init__(allowance, limit=limit)
        self._size = size
        self._by_row: Any = weakref.WeakKeyDictionary()  # by storage, then by level
        self.growth = Growth()

    def source_in_row(self, tensors: list[Any], row: int) -> Source | None:
        """That of the first of these whose row is bad. Any other shape is taken as a whole."""
        for tensor in floats_in(tensors):
            part = tensor[row] if self._has_rows(tensor) else tensor
            level = self.level_of(part.abs().max().item())
            known = self._by_row.get(tensor.untyped_storage(), {}).get(level)
            if level:
                own = known[row] if known is not None and part is not tensor else None
                return own or self.source_of([part])
        return None

    def _labelled(
        self, func: Any, arguments: list, before: dict, output: Tensor, masks: dict
    ) -> None:
        storage = output.untyped_storage()
        if not self._has_rows(output):
            self._by_row.pop(storage, None)
            return
        for level, is_bad in _IS_BAD.items():
            if not (left := self._rows_of(masks[level])).any():
                continue
            # The rest of the storage may still hold what it held.
            sources = self._known_rows(output, level).copy()
            for one in filter(self._has_rows, floats_in(arguments)):
                bad, known = is_bad(before.get(id(one), one)), self._known_rows(one, level)
                bad = bad & masks[level] if _is_aligned(func, one, output) else bad
                heirs = left & self._rows_of(bad) & known.astype(bool)
                sources[heirs], left = known[heirs], left & ~heirs
            if left.any():
                chosen = masks[level].new_tensor(left).reshape(-1, *[1] * (output.ndim - 1))
                sources[left] = self._derive(func, arguments, before, output, masks[level] & chosen)
            self._by_row.setdefault(storage, {})[level] = sources

    def _grown(self, func: Any, arguments: list, before: dict, output: Tensor, size: float) -> None:
        if self.limit < OVERFLOWING:  # or the fault is not one of size
            made = functools.partial(self._made, func, size)
            self.growth.note(_sized(arguments, before), abs(size), output, made)

    def _derive(
        self, func: Any, arguments: list, before: dict[int, Tensor], output: Tensor, mask: Tensor
    ) -> Source:
        source = super()._derive(func, arguments, before, output, mask)
        if self.level_of(source.value) != HUGE:
            return source
        inputs = _sized(arguments, before)
        if all(size <= self.limit for size, _ in inputs):
            state = self.growth.state_behind(inputs)
            source.parent = state if state and state.site != source.site else None
        return source

    def _known_rows(self, tensor: Tensor, level: int) -> np.ndarray:
        unknown = np.full(self._size, None, object)
        return self._by_row.get(tensor.untyped_storage(), {}).get(level, unknown)

    def _has_rows(self, tensor: Tensor) -> bool:
        return tensor.shape[:1] == (self._size,)

    def _rows_of(self, mask: Tensor) -> np.ndarray:
        return mask.reshape(self._size, -1).any(dim=1).numpy(force=True)


def _sized(arguments: list, before: dict[int, Tensor]) -> list[tuple[float, Tensor]]:
    return [(before.get(id(one), one).abs().max().item(), one) for one in floats_in(arguments)]


def _is_aligned(func: Any, given: Tensor, output: Tensor) -> bool:
    return torch.Tag.pointwise in func.tags and given.shape == output.shape
