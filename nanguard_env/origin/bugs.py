"""A bug is a class of env, a kind of fault and a field. All such envs in a process share it."""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ..errors import NanGuardWarning, filters_in_force
from ..faults import Fault
from .origin import Origin
from .schedule import Allowance, Schedule

MAX_BUGS = 10


class Bug:
    """What is known of one, how long it may yet be traced, and what people have been told."""

    def __init__(self, env_name: str, fault: Fault, told: set[object]) -> None:
        self.env_name, self.fault = env_name, fault  # its first
        self.schedule, self.allowance = Schedule(), Allowance(0)
        self.origin: Origin | None = None
        self.is_pursued = self.is_settled = False  # the search for its origin has begun, and ended
        self.is_summed_up = False
        self.told = told  # what people have heard, of this bug and of the others of its class
        self._followers: list[Callable[[Origin], object]] = []

    @property
    def name(self) -> str:
        """The same in every process."""
        return f"{self.fault.kind} in {self.fault.field} of {self.env_name}"

    def follow(self, function: Callable[[Origin], object]) -> None:
        """Call it with each origin that is found from now on."""
        if not self.is_settled:
            self._followers.append(function)

    def learn(self, origin: Origin) -> None:
        """Any but a suspect ends the search. A suspect says more than "unknown" does."""
        if origin.kind != "suspect":
            self.is_settled = True
            self.allowance.end()
        if self.origin is None or origin.kind not in ("suspect", "unknown"):
            self.origin = origin
            for function in self._followers:
                function(origin)


class Kin:
    """The bugs of one class of env."""

    def __init__(self) -> None:
        self.bugs: dict[tuple[str, str], Bug] = {}  # by kind and field
        self.tracer: Callable[[], Any] = lambda: None  # a weak reference to the one that they share
        self.audience, self._told = _audience(), set[object]()

    def bug(self, env_name: str, fault: Fault) -> Bug:
        """The one that has this fault."""
        if (key := (fault.kind, fault.field)) not in self.bugs:
            self.bugs[key] = Bug(env_name, fault, self._told)
        return self.bugs[key]

    def has_room(self) -> bool:
        """Whether one more may be traced. A fault can move through any number of fields."""
        return sum(bug.is_pursued for bug in self.bugs.values()) < MAX_BUGS

    @property
    def is_current(self) -> bool:
        """Whether whoever heard of its bugs is still the one who hears our warnings."""
        filters, *rest = _audience()
        return filters is self.audience[0] and rest == [*self.audience[1:]]


by_class: weakref.WeakKeyDictionary[type, Kin] = weakref.WeakKeyDictionary()


def current_kin(kind: type) -> Kin | None:
    """That of this class, if it has had a fault."""
    kin = by_class.get(kind)
    return kin if kin and kin.is_current else None


def _audience() -> tuple[object, ...]:
    """A forked process, a notebook's next cell and a test that catches warnings each start anew."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    ours = [one for one in filters_in_force() if one[2] is NanGuardWarning]
    return filters_in_force(), ours, os.getpid(), getattr(shell, "execution_count", None)
