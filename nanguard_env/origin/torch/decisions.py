"""A NaN that is never returned, but that a comparison has turned into a flag."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from ..schedule import Allowance
from ..source import Source
from .tracer import Tracer, floats_in

_COMPARISONS = "lt", "le", "gt", "ge"


class DecisionTracer(Tracer):
    """Beside each such flag it computes another, in which the comparison went the other way."""

    def __init__(self) -> None:
        super().__init__(Allowance())
        self._others: Any = WeakTensorKeyDictionary()  # each with the source of its NaN

    def deciding(self, flags: object) -> Source | None:
        """That of the NaN that has decided one of these flags, if one has."""
        return (
            self._others[flags][1] if isinstance(flags, Tensor) and flags in self._others else None
        )

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        other = self._safely(self._other_result, func, args, kwargs or {})
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if type(result) is Tensor:
            self._others.pop(result, None)
            if other and not result.is_floating_point() and not torch.equal(other[0], result):
                self._others[result] = other
        return result

    def _other_result(self, func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Source] | None:
        tensors = [one for one in args if isinstance(one, Tensor)]
        if func.overloadpacket.__name__ in _COMPARISONS and "out" not in kwargs:
            nans = [one for one in floats_in(tensors) if one.isnan().any()]
            source = self.source_of(nans)
            return (func(*args) ^ nans[0].isnan(), source) if source else None
        sources = [self._others[one][1] for one in tensors if one in self._others]
        if not sources or "out" in kwargs or torch.Tag.nondeterministic_seeded in func.tags:
            return None
        return func(*map(self._other, args), **kwargs), sources[0]

    def _other(self, argument: object) -> object:
        """A copy, since the operation may write to it."""
        if not isinstance(argument, Tensor):
            return argument
        return self._others.get(argument, (argument,))[0].clone()
