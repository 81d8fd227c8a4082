"""A fault: its kind, its place, and the sentence that tells it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal[
    "nan",
    "inf",
    "magnitude",
    "malformed",
    "empty_mask",
    "exception",
    "simulator",
    "hang",
    "outlier",
    "unseen_nan",
]
Side = Literal["env", "policy", "learner"]
RELABELLED = "compute_reward"  # the field of a reward that HER has asked for
_LEARNERS = "gradient", "log_std", "std", "state", "input", "output", "value", "ent_coef"
_SIDES: dict[str, Side] = {"action": "policy", **dict.fromkeys(_LEARNERS, "learner")}


def element_name(field: str, index: Sequence[object] | None) -> str:
    """Such as `observation.lidar[3]`; the field alone, if it has no elements."""
    return f"{field}[{', '.join(map(str, index))}]" if index else field


@dataclass(frozen=True)
class Fault:
    """One bad field of one step."""

    kind: Kind
    field: str
    index: tuple[int, ...] | None = None
    """The first bad element, where the field has elements."""
    detail: str = ""
    agent: Any = None
    sub_env: int | None = None
    step: int = 0
    term: str | None = None
    """The simulator's name for the part of the observation that has the element."""

    @property
    def side(self) -> Side:
        """Whose fault it is."""
        return _SIDES.get(self.field.partition(".")[0], "env")

    @property
    def element(self) -> str:
        """The field and index, such as `observation.lidar[3]`."""
        return element_name(self.field, self.index)

    def __str__(self) -> str:
        if self.side == "learner":
            return self.detail
        if self.field == RELABELLED:
            return f"the env's compute_reward returned {self.detail} for a relabelled goal"
        subject = "the policy sent" if self.side == "policy" else "the env returned"
        element = f"{self.element} (the term {self.term})" if self.term else self.element
        what = {
            "nan": f"{subject} NaN in {element}",
            "inf": f"{subject} {self.detail} in {element}",
            "magnitude": f"{subject} a value too large in {element} ({self.detail})",
            "outlier": f"{subject} an outlier in {element} ({self.detail})",
            "unseen_nan": f"a NaN that the env never returns decided {self.field}",
            "malformed": f"{subject} a malformed {self.field} ({self.detail})",
            "empty_mask": f"the env left no legal action in {self.element} (empty_mask)",
            "exception": f"the env raised {self.detail}",
            "simulator": f"the env's simulator raised its alarm ({self.detail})",
            "hang": "the env did not return",
        }.get(self.kind, f"{self.kind} in {self.element}")
        agent = "" if self.agent is None else f" for agent {self.agent!r}"
        sub_env = "" if self.sub_env is None else f" in sub-env {self.sub_env}"
        return f"{what}{agent}{sub_env} at {f'step {self.step}' if self.step else 'reset'}"
