"""An incident without the user's text. What is left is numbers and names."""

import dataclasses
import re
import zlib
from pathlib import PurePath
from typing import Any

from ..faults import Fault
from ..options import Options
from ..origin import Origin
from ..values import Form, Packed, Series, Unstored, pack, unpack
from .incident import TRANSITION, Incident, Step, replay_data
from .recording import Recording
from .tags import MEMBER, OBJECT, TABLE

WITHHELD = Unstored("private text")
PRIVATE = "private"
"""The kind of a snapshot's row that held text. Its checksum is 1 if that was not as at birth."""
_SNAPSHOTS = ("birth", "checkpoint", "last_reset", "end")
_RENDER_MODES = ("human", "rgb_array", "ansi")
_HOLDERS = ("dict", "list", "tuple", "graph")
_HOLDS_NAMES = ("object", "dict", "list", "enum", "alias")

_QUOTED = re.compile(r"""(?<=[\[( ])(?<!column )b?(['"])(\\.|(?!\1).)*\1""")

Row = tuple[Any, ...]


def redacted(incident: Incident) -> Incident:
    """A copy for the folder. Its `withheld` says what has been left out."""
    recipe, recording = replay_data(incident)
    states = recording.states if isinstance(recording, Recording) else None
    words = set(states["code"].get("words", ())) if states else set()
    redactor = _Redactor(words, _fields_of(incident))
    options = dict(incident.options)
    if options.get("record_dir") not in (None, Options.record_dir):
        options["record_dir"] = str(WITHHELD)
    return dataclasses.replace(
        incident,
        faults=list(map(redactor.fault, incident.faults)),
        _recipe=redactor.recipe(recipe),
        _recording=recording if isinstance(recording, str) else redactor.recording(recording),
        **{name: redactor.field(getattr(incident, name)) for name in TRANSITION},
        recent=[Step(step.step, *map(redactor.field, step[1:])) for step in incident.recent],
        options=options,
        origin=incident.origin and redactor.origin(incident.origin),
        withheld=list(dict.fromkeys([*incident.withheld, *redactor.withheld])),
    )


def without_message(fault: Fault) -> Fault:
    """Of an exception, this keeps only the type."""
    detail = fault.detail.partition(":")[0] if fault.kind == "exception" else fault.detail
    return dataclasses.replace(fault, detail=detail)


def is_withheld(value: object) -> bool:
    """Whether it stands for text that has been left out, or holds such a value."""
    if isinstance(value, dict | list | tuple):
        return any(map(is_withheld, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Unstored) and value == WITHHELD


class _Redactor:
    """A dict's key is a name only if the env's code has that word. Any other key is data."""

    def __init__(self, words: set[int], fields: set[object]) -> None:
        self._words, self._fields = words, fields
        self.withheld: list[str] = []

    def fault(self, fault: Fault) -> Fault:
        if fault != (shorter := without_message(fault)):
            self.withheld.append("the exception's message")
        return shorter

    def origin(self, origin: Origin) -> Origin:
        """Its own line and a table's columns stay. Keys, labels of rows and other lines go."""

        def without_text(text: str) -> str:
            return _QUOTED.sub(lambda key: key[0] if key[0] in line else "...", text)

        line = origin.source or ""
        public = dataclasses.replace(
            origin,
            explanation=without_text(origin.explanation),
            attribute=origin.attribute and without_text(origin.attribute),
            callers=[(file, number, "") for file, number, _ in origin.callers],
        )
        if dataclasses.replace(public, callers=origin.callers) != origin:
            self.withheld.append("the text in the origin")
        return public

    def field(self, value: object) -> Any:
        """An action, observation or reward. With keys that are no fields, it is data."""
        packed = pack(value)
        if not _keys(packed[0]) <= self._fields:
            return self._value(unpack(packed), "the text in the steps")
        if not _has_text(packed[0]):
            return value
        self.withheld.append("the text in the steps")
        return _without_text(unpack(packed))

    def recipe(self, recipe: dict[str, Any]) -> dict[str, Any]:
        if not recipe:
            return recipe
        public = self._part(recipe) | {"wrappers": list(map(self._part, recipe["wrappers"]))}
        public["args"] = self._value(recipe["args"], "the env's arguments")
        public["factory"] = recipe["factory"] and self._part(recipe["factory"])
        if recipe.get("argv"):
            self.withheld.append("the command line")
        return public | {"argv": []}

    def recording(self, recording: Recording) -> Recording:
        actions, marks = recording.actions, recording.marks
        if any(map(_has_text, actions.forms)):
            actions = Series.of(pack(self.field(unpack(action))) for action in actions)
        if not all(map(_is_bare_mark, marks.forms)):
            marks = Series.of(map(self._mark, marks))
        states = recording.states and self._states(recording.states)
        conditions = recording.conditions and _conditions(recording.conditions)
        return dataclasses.replace(
            recording, actions=actions, marks=marks, states=states, conditions=conditions
        )

    def _part(self, part: dict[str, Any]) -> dict[str, Any]:
        """The env, a wrapper or the factory."""
        given = {key: part[key] for key in ("kwargs", "guessed") if part.get(key)}
        return part | {key: self._arguments(some) for key, some in given.items()}

    def _arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        named = {name: value for name, value in arguments.items() if name.isidentifier()}
        if len(named) < len(arguments):
            named["others"] = WITHHELD
        return {
            name: value
            if _is_render_mode(name, value)
            else self._value(value, f"the argument {name}")
            for name, value in named.items()
        }

    def _mark(self, packed: Packed) -> Packed:
        if _is_bare_mark(packed[0]):
            return packed
        mark = unpack(packed)
        if mark["reset"]:
            mark["reset"] = {
                k: self._value(v, f"the reset's {k}") for k, v in mark["reset"].items()
            }
        if "keywords" in mark:
            mark["keywords"] = self._arguments(mark["keywords"])
        if "attributes" in mark:
            mark["attributes"] = [
                (layer, name, self._value(value, f"{layer}.{name}"))
                for layer, name, value in mark["attributes"]
                if name.isidentifier()
            ]
        return pack(mark)

    def _states(self, states: dict[str, Any]) -> dict[str, Any]:
        at_birth = {row[0]: row[2] for row in states["birth"]}
        public = {name: states[name] and self._rows(states[name], at_birth) for name in _SNAPSHOTS}
        code = {key: value for key, value in states["code"].items() if key != "words"}
        return states | public | {"code": code}

    def _rows(self, rows: list[Row], at_birth: dict[Any, int]) -> list[Row]:
        """A row with text is emptied. So is a holder with text for a key, and its items go."""
        kinds = {path: kind for path, kind, *_ in rows}
        hidden: set[Any] = set()
        for path, kind, _, value, _ in rows:
            is_key = kinds.get(path[:-1]) == "dict"
            if path[1:] and not (self._is_name(path[-1]) if is_key else _is_attribute(path[-1])):
                hidden.add(path[:-1] if path[:-1] in kinds else path)
            elif kind not in _HOLDS_NAMES and is_withheld(
                self._public(_as_in_the_env(kind, value))
            ):
                hidden.add(path)
        hidden |= {row[0] for row in rows if row[1] == "alias" and _top_of(row[3], hidden)}
        public: list[Row] = []
        changed: dict[Row, bool] = {}
        for row in rows:
            if (top := _top_of(row[0], hidden)) is None:
                public.append(row)
            elif _is_attribute(top[-1]) or kinds.get(top[:-1]) == "dict" or not top[1:]:
                changed[top] = changed.get(top, False) or at_birth.get(row[0]) != row[2]
        self.withheld += (".".join(map(str, path)) for path in changed)
        return public + [(path, PRIVATE, int(flag), None, False) for path, flag in changed.items()]

    def _value(self, value: object, name: str) -> Any:
        public = self._public(value)
        if is_withheld(public):
            self.withheld.append(name)
        return public

    def _public(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self._public, value))
        if not isinstance(value, dict):
            return _without_text(value)
        if _is_tagged(value, MEMBER, "name"):
            return value
        if _is_tagged(value, OBJECT, "fields"):
            fields = value["fields"]
            if all(map(_is_attribute, fields)):
                return value | {"fields": {name: self._public(v) for name, v in fields.items()}}
        elif _is_tagged(value, TABLE, "index", "columns"):
            index, *columns = map(self._column, [value["index"], *value["columns"]])
            return value | {"index": index, "columns": columns}
        elif all(map(self._is_name, value)):
            return {key: self._public(item) for key, item in value.items()}
        return WITHHELD

    def _column(self, column: tuple[Any, ...]) -> tuple[Any, ...]:
        name, dtype, cells = column
        return name, dtype, WITHHELD if is_withheld(self._public(cells)) else cells

    def _is_name(self, key: object) -> bool:
        if not isinstance(key, str):
            return isinstance(key, int)
        return key.isidentifier() and zlib.crc32(key.encode()) in self._words


def _fields_of(incident: Incident) -> set[object]:
    """The keys in its own step, which are those of the spaces unless it is malformed."""
    if any(fault.kind == "malformed" for fault in incident.faults):
        return set()
    return _keys(pack([getattr(incident, name) for name in TRANSITION])[0])


def _keys(form: Form) -> set[object]:
    own = set(form[2]) if form[0] == "dict" else set()
    return own.union(*map(_keys, form[1])) if form[0] in _HOLDERS else own


def _is_render_mode(name: str, value: object) -> bool:
    """Gymnasium's own modes are names."""
    return name == "render_mode" and isinstance(value, str) and value in _RENDER_MODES


def _as_in_the_env(kind: str, value: Any) -> Any:
    return dict(value) if kind == "pairs" and all(type(k) is str for k, _ in value) else value


def _is_tagged(value: dict[Any, Any], *keys: str) -> bool:
    return tuple(value) == keys


def _is_attribute(step: object) -> bool:
    return not isinstance(step, str) or step.isidentifier()


def _top_of(path: Row, hidden: set[Any]) -> Row | None:
    """The outermost of the hidden paths that it begins with."""
    return next((path[:n] for n in range(1, len(path) + 1) if path[:n] in hidden), None)


def _without_text(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(map(_without_text, value))
    is_text = isinstance(value, str | PurePath) and not isinstance(value, Unstored)
    return WITHHELD if is_text else value


def _has_text(form: Form) -> bool:
    if form[0] in _HOLDERS:
        return any(map(_has_text, form[1]))
    return form[0] in ("text", "path")


def _is_bare_mark(form: Form) -> bool:
    """Whether it holds no more than generators and a seed, as nearly all do."""
    parts = dict(zip(form[2], form[1], strict=True))
    reset = parts["reset"]
    has_options = reset[0] != "none" and (_has_text(reset) or reset[1][1][0] != "none")
    return len(parts) == 3 and not has_options


def _conditions(conditions: dict[str, Any]) -> dict[str, Any]:
    filters = [one for one in conditions["filters"] if not one[1]]  # those with no message
    place = conditions["raised_at"]
    return conditions | {"filters": filters, "raised_at": place and (place[0], "")}
