"""One recorded fault."""

import dataclasses
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..faults.fault import Fault
from .journal import Log


class Step(NamedTuple):
    step: int
    action: Any
    observation: Any
    reward: Any


@dataclasses.dataclass(eq=False, repr=False)
class Incident:
    """A fault, the transition that had it, and what led up to it."""

    faults: list[Fault]
    """Every fault of the step. `kind`, `field` and the like describe the first."""
    response: str
    env_name: str
    time: str
    versions: dict[str, str]
    episode: int = 0
    action: Any = None
    env_action: Any = None
    observation: Any = None
    reward: Any = None
    terminated: bool = False
    truncated: bool = False
    recent: list[Step] = dataclasses.field(default_factory=list)
    """The latest steps of the episode, the faulty one last."""
    history: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """For a fault of the learner: its latest updates."""
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    path: Path | None = None
    _recipe: dict[str, Any] = dataclasses.field(default_factory=dict)
    _log: Log | str = "it holds no actions"

    @property
    def fault(self) -> Fault:
        return self.faults[0]

    @property
    def kind(self) -> str:
        return self.fault.kind

    @property
    def field(self) -> str:
        return self.fault.field

    @property
    def index(self) -> tuple[int, ...] | None:
        return self.fault.index

    @property
    def step(self) -> int:
        return self.fault.step

    @property
    def agent(self) -> Any:
        return self.fault.agent

    @property
    def sub_env(self) -> int | None:
        return self.fault.sub_env

    def command(self) -> str:
        """The shell command that replays it; or, where nothing can, that shows it."""
        path = str(self.path)
        path = subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(path)
        if not isinstance(self._log, Log):
            return f"nanguard show {path}"
        flag = f" {self._recipe.get('env_flag')}" if self._recipe.get("needs_env_flag") else ""
        return f"nanguard replay {path}{flag}"

    def __repr__(self) -> str:
        return f"<Incident of {self.env_name}: {self.fault}>"
