import dataclasses
from typing import Literal

from ..readable import Readable

OriginKind = Literal[
    "operation", "constant", "data", "suspect", "exception", "policy", "hang", "unknown"
]


@dataclasses.dataclass(frozen=True)
class Origin(Readable):
    """Where a bad value was first made, and from what."""

    kind: OriginKind
    explanation: str
    file: str | None = None
    line: int | None = None
    source: str | None = None
    """The text of that line."""
    operation: str | None = None
    step: int | None = None
    """None if it was made before the faulty episode."""
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    """The values that went in, by the expression that gave each."""
    attribute: str | None = None
    """The state or data that held the value between steps, if any did."""
    index: tuple[int, ...] | None = None
    callers: list[tuple[str, int, str]] = dataclasses.field(default_factory=list)
    """The file, line and text of each of your own calls that led there, nearest first."""

    def __str__(self) -> str:
        lines = [self.explanation]
        if self.file is not None:
            lines.append(f"  {self.file}:{self.line}")
        if self.source:
            lines.append(f"    {self.source}")
        lines += [f"  {name} = {value}" for name, value in self.inputs.items()]
        lines += [f"  called from {file}:{line}  {text}" for file, line, text in self.callers]
        return "\n".join(lines)


def unknown(why: str, step: int | None = None) -> Origin:
    """One that names no line."""
    return Origin("unknown", f"Cannot tell which line made it. {why}", step=step)


def brief(origin: Origin) -> str:
    """Its place on one line, or else its explanation."""
    if origin.file is None:
        return origin.explanation
    place = f"{origin.file}:{origin.line}" + (f"  {origin.source}" if origin.source else "")
    if origin.kind == "data":
        return f"{origin.attribute or 'a value from outside'}, read at {place}"
    return f"suspected at {place}" if origin.kind == "suspect" else place
