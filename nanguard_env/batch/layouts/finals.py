"""The last observations of rows that a batch has reset in the same step."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from ...faults import ABSENT
from ...spaces import Keys, children, get, replace, walk
from ...values.tensors import arrays_in, rebuilt, with_array
from ..rows import row_of, with_rows

FINAL_KEYS = "final_obs", "final_observation"


def is_by_row(given: object) -> bool:
    """Whether it has an item for each row, as Gymnasium's has, and is not stacked."""
    return isinstance(given, list) or (isinstance(given, np.ndarray) and given.dtype.kind == "O")


def read_finals(space: Space, given: Any, ended: list[int], observations: Any) -> dict[int, Any]:
    """By row. A field that is not given shows the row's new observation."""
    if given is None or not ended:
        return dict.fromkeys(ended, ABSENT)
    if is_by_row(given):
        return {row: given[row] for row in ended}
    finals = {row: row_of(space, observations, row) for row in ended}
    for path, own in (places := _places(space, given)):
        stacked = get(given, own)
        if len(stacked) < len(get(observations, path)) and len(stacked) != len(ended):
            return dict.fromkeys(ended, ABSENT)  # they are those of an earlier step
        for at, row in enumerate(ended):
            value = stacked[at if len(stacked) == len(ended) else row]
            finals[row] = replace(finals[row], path, value)
    return finals if places else dict.fromkeys(ended, ABSENT)


def write_finals(space: Space, given: Any, finals: Mapping[int, Any], size: int) -> Any:
    """A copy of what was given, in the same form, with these rows."""
    if is_by_row(given):
        return rebuilt(given, dict(finals))
    for path, own in _places(space, given):
        stacked, rows = get(given, own), {row: get(finals[row], path) for row in sorted(finals)}
        if len(stacked) == size:
            stacked = with_rows(get(space, path), stacked, rows)
        else:
            stacked = np.array(list(rows.values()), stacked.dtype)
        given = replace(given, own, stacked)
    return given


def map_finals(space: Space, given: Any, change: Callable[[Keys, Any], object]) -> Any:
    """A copy of what was given, with each array changed according to its field."""
    if is_by_row(given):
        return rebuilt(given, {at: map_finals(space, one, change) for at, one in enumerate(given)})
    for path, own in _places(space, given):
        given = with_array(given, own, change(path, get(given, own)))
    return given


def _places(space: Space, given: object) -> list[tuple[Keys, Keys]]:
    """Each field's path in the space, and in what is given. That may be one array for a Dict."""
    arrays = arrays_in(given)
    fields = [field for field in walk(space, "") if children(field.space) is None]
    if () not in arrays:
        return [(field.path, field.path) for field in fields if field.path in arrays]
    alike = [field for field in fields if field.space.shape == arrays[()].shape[1:]]
    return [(field.path, ()) for field in (fields if len(fields) == 1 else alike[:1])]
