"""What each sub-env of a batch has returned. The batch copies it, and labels would not follow."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from ...faults import Transition
from .reading import Fields, traced_fields
from .tracer import Tracer

_METHODS = "step", "reset"


class Answers:
    """It stands in for their methods, but not while one of them runs: an env may copy itself."""

    def __init__(self, sub_envs: list[Any], tracer: Tracer) -> None:
        self._sub_envs, self._tracer = sub_envs, tracer
        self._own: dict[int, dict[str, Any]] = {}  # by row, those that it has hidden
        self.latest: dict[tuple[int, bool], Fields] = {}  # by row, and whether of a reset

    @contextlib.contextmanager
    def noted(self) -> Iterator[None]:
        """While this lasts."""
        try:
            for row in range(len(self._sub_envs)):
                self._stand_in(row)
            yield
        finally:
            for row in sorted(self._own, reverse=True):  # two rows may be one env
                self._step_aside(row)

    def _stand_in(self, row: int) -> None:
        attributes = vars(self._sub_envs[row])  # some wrappers pass on what is set on them
        self._own[row] = {name: attributes[name] for name in _METHODS if name in attributes}
        attributes |= {name: functools.partial(self._call, row, name) for name in _METHODS}

    def _step_aside(self, row: int) -> None:
        attributes = vars(self._sub_envs[row])
        for name in _METHODS:
            attributes.pop(name, None)
        attributes |= self._own.pop(row)

    def _call(self, row: int, name: str, /, *args: object, **named: object) -> Any:
        self._step_aside(row)
        try:
            returned = getattr(self._sub_envs[row], name)(*args, **named)
        finally:
            self._stand_in(row)
        with self._tracer.paused():
            values = returned[: 1 if name == "reset" else 4]
            fields = traced_fields(self._tracer.labels, Transition(0, *values))
            self.latest[row, name == "reset"] = fields
        return returned
