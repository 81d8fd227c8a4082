"""One recorded fault."""

import dataclasses
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ..faults import Fault, Kind
from ..origin import Origin
from ..readable import Readable
from ..recovery import Response
from .command import quoted, replay_command
from .recording import Recording

LearnerResponse = Literal["skipped", "warned", "raised"]
TRANSITION = ("action", "env_action", "observation", "reward")


class Step(NamedTuple):
    """One step of the lead-up to a fault."""

    step: int
    action: Any
    observation: Any
    reward: Any


@dataclasses.dataclass(eq=False, repr=False)
class Incident(Readable):
    """A fault, the transition that had it, and what led up to it."""

    faults: list[Fault]
    """Every fault of the step. `kind`, `field` and the like describe the first."""
    response: Response | LearnerResponse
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
    _recording: Recording | str = "it holds no actions"
    total_steps: int | None = None
    """How many steps the guard had seen, this one included. The oldest files do not say."""
    origin: Origin | None = None
    """Where the values of its bug are made, once the run has found that out."""
    withheld: list[str] = dataclasses.field(default_factory=list)
    """What it lacks because it is text that stayed on the machine that recorded it."""
    advice: str = ""
    """What the guard said that it had done, and what to do."""
    learner: dict[str, float] = dataclasses.field(default_factory=dict)
    """For a fault of the learner: which one of the run it was, and its settings."""
    _is_local: bool = False  # it is known to have been recorded by this user, on this machine

    @property
    def fault(self) -> Fault:
        """The fault that the incident was written for."""
        return self.faults[0]

    @property
    def kind(self) -> Kind:
        """What was wrong."""
        return self.fault.kind

    @property
    def field(self) -> str:
        """Where it was wrong, such as `observation.lidar`."""
        return self.fault.field

    @property
    def index(self) -> tuple[int, ...] | None:
        """The first bad element, where the field has elements."""
        return self.fault.index

    @property
    def step(self) -> int:
        """The step within the episode, where reset is 0."""
        return self.fault.step

    @property
    def agent(self) -> Any:
        """The agent that had the fault, if there are several."""
        return self.fault.agent

    @property
    def sub_env(self) -> int | None:
        """The sub-env that had the fault, in a batch."""
        return self.fault.sub_env

    def command(self) -> str:
        """The shell command that replays it; or, where nothing can, that shows it.

        In a notebook it is a line of Python.
        """
        if not isinstance(self._recording, Recording):
            return f"nanguard show {quoted(self.path)}"
        return replay_command(self.path, self._recipe)

    def __str__(self) -> str:
        return f"{self!r}\nOrigin: {self.origin}" if self.origin else repr(self)

    def __repr__(self) -> str:
        return f"<Incident of {self.env_name}: {self.fault}>"


def replay_data(incident: Incident) -> tuple[dict[str, Any], Recording | str]:
    """The recipe, and the recording or why there is none. Neither is a promise to users."""
    return incident._recipe, incident._recording  # noqa: SLF001


def is_local(incident: Incident) -> bool:
    """Whether it was recorded here, so that the places of code that it names can be trusted."""
    return incident._is_local  # noqa: SLF001
