import dataclasses
from typing import Literal

OriginKind = Literal["operation", "constant", "data", "exception", "policy", "hang", "unknown"]


@dataclasses.dataclass(frozen=True)
class Origin:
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

    def __str__(self) -> str:
        lines = [self.explanation]
        if self.file is not None:
            lines += [f"  {self.file}:{self.line}", f"    {self.source}"]
        lines += [f"  {name} = {value}" for name, value in self.inputs.items()]
        return "\n".join(lines)
