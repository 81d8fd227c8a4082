"""What a back end labels each bad value with. The first of a chain becomes an `Origin`."""

import dataclasses
import linecache
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

from ..faults import Fault, size_and_limit
from ..user_code import Line
from .origin import Origin, OriginKind

HUGE, INF, NAN = 1, 2, 3  # how bad a value is; a healthy one has 0

_CALLERS = 3
GROWN = 1e3  # a state that diverges is followed from this size
OVERFLOWING = 1e19  # from here a square overflows float32. No int64, such as a date, gets there

Birth = Callable[[tuple[Any, ...]], bool | None]
"""Whether an env's value, by the keys to it, was bad when the guard was made. None if unknown."""
SiteKind = Literal["arithmetic", "matmul", "call", "index", "attribute", "constant", "store"]


@dataclasses.dataclass(frozen=True)
class Site:
    """One operation in the user's code."""

    kind: SiteKind
    file: str  # empty if it is not known
    line: int
    text: str  # the expression, or the name of torch's operation
    module: str = ""  # the class of the torch module that ran it
    callers: tuple[Line, ...] = dataclasses.field(default=(), compare=False)  # nearest first

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else "an unknown line"

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def origin(self, kind: OriginKind, explanation: str, **more: Any) -> Origin:
        """One that has this place."""
        if not self.file:
            return Origin(kind, explanation, **more)
        callers = [(*one, linecache.getline(*one).strip()) for one in self.callers[:_CALLERS]]
        place = self.file, self.line, self.source or None
        return Origin(kind, explanation, *place, callers=callers, **more)


NOWHERE = Site("call", "", 0, "")


class Moment(NamedTuple):
    """One operation of one call."""

    call: int
    operation: int
    site: Site


@dataclasses.dataclass(eq=False)
class Source:
    """Where one or more bad elements came from."""

    # What is "stored" is yet to be followed further back, and healthy steps have "benign" values.
    kind: OriginKind | Literal["stored", "benign"]
    made: Moment | None = None
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)  # by expression, as shown
    value: float = float("nan")
    parent: "Source | None" = None  # that of the infinity or huge value that went in
    why: str = ""  # it is unknown
    operands: list[float] = dataclasses.field(default_factory=list)  # torch's have no expressions
    node: str = ""  # of torch's backward pass

    # For a value that the env kept between calls.
    holder: Any = None
    index: tuple[int, ...] | None = None
    element: str = ""  # the holder and index, as people would write them
    stored_before: int = 0  # a call
    read: Moment | None = None

    @property
    def site(self) -> Site:
        return self.made.site if self.made else NOWHERE

    @property
    def is_large_data(self) -> bool:
        """Whether the env has merely kept it, and it is finite."""
        return self.kind == "stored" and math.isfinite(self.value)

    def order(self) -> tuple[int, int]:
        return (self.made.call, self.made.operation) if self.made else (-2, 0)

    def place(self) -> Any:
        return self.made.site if self.made else self.holder

    def chain(self) -> Iterator["Source"]:
        """Itself, and then each that led to it."""
        yield self
        if self.parent is not None:
            yield from self.parent.chain()


def limit_for(fault: Fault) -> float:
    """The size from which a trace of this fault follows finite values."""
    is_finite = fault.kind in ("magnitude", "outlier")
    return min(size_and_limit(fault)[1], OVERFLOWING) if is_finite else OVERFLOWING
