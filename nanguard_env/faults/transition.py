"""What a check looks at."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from ..values import NONE, Packed

ABSENT: Any = object()
"""No value is due: the reward of a reset, or the observation of an agent whose turn it is not."""
FLAGS = "terminated", "truncated"


class Transition(NamedTuple):
    """What one agent or sub-env got from one step or reset. Repair makes another."""

    step: int  # within the episode, where reset is 0
    observation: Any = ABSENT
    reward: Any = ABSENT
    terminated: Any = False
    truncated: Any = False
    info: Any = None
    action: Packed = NONE  # as the policy sent it
    mask: object = ABSENT  # what `action_masks()` returned
    alarm: str = ""  # the simulator's, if it raised one
    error: Exception | None = None  # what the env raised, in place of an answer
    acts_next: bool = True
    agent: Hashable = None
    sub_env: int | None = None
    note: dict[str, str] | None = None  # what the guard did, if it repaired this

    @property
    def ended(self) -> bool:
        return bool(self.terminated or self.truncated)

    @property
    def owner(self) -> Hashable:
        return self.agent if self.sub_env is None else self.sub_env
