"""Labels the bad values that an env holds already when a trace begins."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from ..source import Source
from .holders import Holder, holders
from .labels import filled_with
from .numbers import as_floats, is_pandas, numbers_in
from .tracer import Tracer

Held = list[tuple[Holder, Any]]
Index = tuple[int, ...]
_MAX_NAMED_ELEMENTS = 20_000


def held_by(env: object, tracer: Tracer) -> Held:
    """Each holder of the env's, or of its modules', with its value."""
    code = tracer.instrumenter
    return list(holders(env, tracer.user_code, code.files, code.names()))


def label_state(
    tracer: Tracer, held: Held, call: int, earlier: Callable[[Holder, Any], dict[Index, Any]]
) -> Held:
    """Returns the holders of bad values. `earlier` has one's known sources, by their position."""
    labels, stored = tracer.labels, Source("stored", stored_before=call)
    tables = [value for _, value in held if is_pandas(value) and value.ndim == 2]
    labelled: dict[int, Holder] = {}  # by number
    for holder, value in held:
        known, whole = earlier(holder, value), dataclasses.replace(stored, holder=holder)
        for at, number in numbers_in(value):
            badness = labels.badness_of(number)
            if not badness.any() or labelled.get(id(number), holder) != holder:
                continue
            values = as_floats(number)
            sources, name = (
                filled_with(whole, badness.shape),
                _Names(_path(holder, value, at), number, tables),
            )
            is_repeated = id(number) in labelled  # as `np.nan` is in a list, so it has no one place
            indices = np.argwhere(badness)[: 0 if is_repeated else _MAX_NAMED_ELEMENTS]
            for index in map(tuple, indices.tolist()):
                source = (known[at][index] if known.get(at) is not None else None) or stored
                if source.holder is None:
                    place: Any = {"holder": holder, "index": (*at, *index), "element": name(index)}
                    place |= {"value": float(values[index])} if source is stored else {}
                    source = dataclasses.replace(source, **place)
                sources[index] = source
            labelled[id(number)] = holder
            labels.put(number, sources)
    bad = set(labelled.values())
    return [(holder, value) for holder, value in held if holder in bad]


class _Names:
    """Writes an element of one array or table as people would."""

    def __init__(self, name: str, number: Any, tables: list[Any]) -> None:
        self._name = name
        self._number, self._tables = number, tables
        self._column = functools.cache(self._copied_column)

    def __call__(self, index: Index) -> str:
        number = self._number
        if is_pandas(number):
            column = number.columns[index[1]] if number.ndim == 2 else number.name
            return f"{self._name}.iloc{list(index)} ({_cell(number, column, index[0])})"
        if not index:
            return self._name
        found = self._column(index[1:]) if len(index) <= 2 else None
        return f"{self._name}{list(index)}" + (f" ({_cell(*found, index[0])})" if found else "")

    def _copied_column(self, at: Index) -> tuple[Any, object] | None:
        """Envs keep a table's values in an array too. This is the one column that has the same."""
        tables = [table for table in self._tables if len(table) == len(self._number)]
        values = as_floats(self._number).T[at] if tables else np.empty(0)
        with np.errstate(all="ignore"):
            alike = {
                name: table
                for table in tables
                for name, column in table.items()
                if np.allclose(as_floats(column), values, equal_nan=True)
            }
        return next((table, name) for name, table in alike.items()) if len(alike) == 1 else None


def _path(holder: Holder, value: Any, at: Index) -> str:
    """That of the number at these positions among the holder's lists and dicts."""
    name = holder.name
    for position in at:
        key = list(value)[position] if isinstance(value, dict) else position
        name += f"[{key!r}]"
        value = value[key] if isinstance(value, dict | list | tuple) else list(value)[position]
    return name


def _cell(table: Any, column: object, position: int) -> str:
    label = table.index[position]
    row = f"row {label if isinstance(label, int | np.integer) else repr(str(label))}"
    return row if column is None else f"column {str(column)!r}, {row}"
