"""One check for each field of a space, built once."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium import Space, spaces

from ..options import Options, for_field, magnitude_limit
from ..spaces import Keys, children, healthy_range, replace
from ..values import Packed, as_numbers, describe, pack, plain_key, vdot, widen
from .fault import Fault
from .numbers import NumbersCheck, filled, first_bad
from .scale import Scales
from .transition import ABSENT

_NUMERIC = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
FieldCheck: TypeAlias = "NumbersCheck | _Group | _FreeForm"
"""All three have the methods that NumbersCheck documents."""


def field_check(
    space: Space, name: str, options: Options, lead: tuple[int, ...], scales: Scales | None = None
) -> FieldCheck:
    """The check for a space; with `lead`, for a batch of its values."""
    if isinstance(space, _NUMERIC):
        return NumbersCheck(space, name, options, lead, scales)
    if children(space) is None:
        return _FreeForm(space, name, options)
    return _Group(space, name, options, lead, scales)


def checks_by_path(check: FieldCheck, path: Keys = ()) -> dict[Keys, Any]:
    """The check of each field that is no Dict or Tuple."""
    if not isinstance(check, _Group):
        return {path: check}
    found = (checks_by_path(child, (*path, key)) for key, child in check._children)  # noqa: SLF001
    return {path: child for some in found for path, child in some.items()}


class _Group:
    """A Dict or Tuple."""

    def __init__(
        self,
        space: Space,
        name: str,
        options: Options,
        lead: tuple[int, ...],
        scales: Scales | None,
    ) -> None:
        self.name, self._lead = name, lead
        self._is_dict = isinstance(space, spaces.Dict)
        parts = children(space) or ()
        self._children = [
            (k, field_check(v, f"{name}.{k}", options, lead, scales)) for k, v in parts
        ]
        self._screens = [(key, child.screen) for key, child in self._children]
        keys = [key for key, _ in self._children]
        self._form_tail = (tuple(map(plain_key, keys)),) if self._is_dict else ()
        self._tag = "dict" if self._is_dict else "tuple"
        self._usual_type = dict if self._is_dict else None

    def screen(self, value: Any) -> Packed | None:
        if type(value) is not self._usual_type and not self._fits(value):
            return None
        forms, datas = [], []
        for key, screen in self._screens:
            try:
                form, data = screen(value[key])  # type: ignore[misc]
            except (KeyError, TypeError):  # the key is missing, or its screen gave None
                return None
            forms.append(form)
            datas.append(data)
        head = self._tag, tuple(forms)
        return head + self._form_tail, b"".join(datas)

    def fill(self, value: object) -> object:
        for key, child in self._children:
            part = self._part(value, key)
            if part is not ABSENT and (new := child.fill(part)) is not part:
                value = replace(value, (key,), new)
        return value

    def faults(self, value: object) -> list[Fault]:
        if not self._fits(value):
            expected = "a dict" if self._is_dict else f"{len(self._children)} items"
            detail = f"expected {expected}, got {describe(value)}"
            return [Fault("malformed", self.name, detail=detail)]
        found = []
        for key, child in self._children:
            part = self._part(value, key)
            missing = [Fault("malformed", child.name, detail="the key is missing")]
            found += missing if part is ABSENT else child.faults(part)
        return found

    def bad_rows(self, batch: object) -> np.ndarray | None:
        bad = np.zeros(self._lead, bool)
        for key, child in self._children:
            part = self._part(batch, key)
            rows = None if part is ABSENT else child.bad_rows(part)
            if rows is None:
                return None
            bad |= rows
        return bad

    def repair(self, value: object, last_good: Any) -> object:
        parts = []
        for key, child in self._children:
            part = self._part(value, key)
            parts.append(last_good[key] if part is ABSENT else child.repair(part, last_good[key]))
        return self._build(parts)

    def blank(self) -> object:
        return self._build([child.blank() for _, child in self._children])

    def _fits(self, value: Any) -> bool:
        if self._is_dict:
            return isinstance(value, Mapping)
        listed = isinstance(value, tuple | list) or getattr(value, "ndim", 0) > 0
        return listed and len(value) == len(self._children)

    def _part(self, value: Any, key: object) -> Any:
        present = self._fits(value) and (not self._is_dict or key in value)
        return value[key] if present else ABSENT

    def _build(self, parts: list[Any]) -> Any:
        if self._is_dict:
            return {key: part for (key, _), part in zip(self._children, parts, strict=True)}
        return tuple(parts)


class _FreeForm:
    """Text, Sequence, Graph, OneOf or a custom space: its floats are checked wherever they sit."""

    def __init__(self, space: Space, name: str, options: Options) -> None:
        self.name, self._space = name, space
        self._fill = for_field(options.fill or {}, name, None)
        self._limit = max(magnitude_limit(options, name), _largest_real_bound(space))

    def screen(self, value: object) -> Packed | None:
        return None if self.faults(value) else pack(value)

    def fill(self, value: object) -> Any:
        if not (self._fill and self._float_faults(value, ())):
            return value
        if isinstance(value, Mapping):
            return {key: self.fill(part) for key, part in value.items()}
        if isinstance(value, spaces.GraphInstance):
            return spaces.GraphInstance(*map(self.fill, value))
        if isinstance(value, tuple | list):
            return tuple(map(self.fill, value))
        array = as_numbers(value)
        return value if array is None or (new := filled(array, self._fill)) is array else new

    def faults(self, value: object) -> list[Fault]:
        if value is None:
            return [Fault("malformed", self.name, detail="got None")]
        return self._float_faults(value, ())

    def bad_rows(self, batch: Any) -> np.ndarray | None:
        return np.array([bool(self.faults(row)) for row in batch])

    def repair(self, value: object, last_good: Any) -> object:
        return last_good if self.faults(value) else value

    def blank(self) -> object:
        return copy.deepcopy(self._space).sample()  # the copy keeps the space's stream as it is

    def _float_faults(self, value: object, position: tuple[int, ...]) -> list[Fault]:
        if isinstance(value, Mapping | tuple | list):
            for at, part in enumerate(value.values() if isinstance(value, Mapping) else value):
                if found := self._float_faults(part, (*position, at)):
                    return found
            return []
        array = as_numbers(value)
        if array is None or array.dtype.kind != "f":
            return []
        if float(vdot(array, array)) < self._limit**2 / 2 and self._limit >= 1:
            return []
        found = first_bad(self.name, widen(array), -self._limit, self._limit)
        return [dataclasses.replace(f, index=(*position, *(f.index or ()))) for f in found]


def _largest_real_bound(space: Space) -> float:
    if isinstance(space, spaces.Box):
        return float(np.abs(healthy_range(space, 0.0, "")).max(initial=0.0))
    inner = getattr(space, "spaces", ())
    nested = [getattr(space, name, None) for name in ("feature_space", "node_space", "edge_space")]
    nested += inner.values() if isinstance(inner, Mapping) else inner
    return max((_largest_real_bound(child) for child in nested if child is not None), default=0.0)
