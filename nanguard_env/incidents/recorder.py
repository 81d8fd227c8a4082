"""Turns a fault, and the journal behind it, into a file."""

import datetime
import platform
import sys
from typing import Any, Protocol

from ..errors import warn
from ..faults.fault import Fault
from ..faults.options import Options
from ..faults.seat import Seat, Turn
from ..spaces.frozen import thaw
from ..version import __version__
from .folder import Folder
from .incident import Incident, Step
from .journal import Log
from .recipe import Recipe

_LIBRARIES = ("numpy", "gymnasium", "mujoco", "pettingzoo", "torch", "stable_baselines3", "ray")


class Source(Protocol):
    """A journal, as far as a record needs one."""

    def lead_up(self, seat: Seat) -> list[tuple[Any, Any, Any]]: ...
    def log(self) -> Log | str: ...


class Recorder:
    def __init__(
        self, options: Options, recipe: Recipe, journal: Source, layers: list[str] | None = None
    ) -> None:
        """`layers` names the action wrappers in use, where the stack may be composed by hand."""
        self.folder = Folder(options.record_dir, options.max_incidents, options.max_disk_mb)
        self.recipe = recipe
        self.journal, self.options, self.layers = journal, options, layers
        self._pointers: dict[tuple[str, str], str] = {}

    def record(self, turns: list[Turn], response: str, episode: int) -> str | None:
        fatal = response == "raised"
        found = [(turn, fault) for turn in turns for fault in turn.faults]
        chosen = next((pair for pair in found if self.folder.admits(pair[1], fatal)), None)
        if chosen is None:
            return None
        turn, fault = chosen
        faults = [fault, *(other for _, other in found if other is not fault)]
        try:
            incident = self._incident(turn, faults, response, episode)
            path = self.folder.save(incident)
        except Warning:
            raise
        except Exception as error:  # an env can return anything, and the run matters more
            warn(f"No incident was written, because recording it failed: {error!r}")
            return None
        if path:
            pointer = f"{path}\nNext: {incident.command()}"
            self._pointers.update({(one.kind, one.field): pointer for one in faults})
        return path

    def pointer(self, fault: Fault, path: str | None) -> str:
        pointer = self._pointers.get((fault.kind, fault.field))
        if pointer is None:
            return f"No incident was written for it: see those in {self.folder.directory}"
        return f"{'Incident' if path else 'An earlier incident like it'}: {pointer}"

    def _incident(self, turn: Turn, faults: list[Fault], response: str, episode: int) -> Incident:
        action = thaw(turn.action)
        env_action = None if faults[0].side == "policy" else action
        if env_action is not None and turn.seat.to_env is not None:
            env_action = turn.seat.to_env(action)
        observation, reward = turn.raw
        earlier = self.journal.lead_up(turn.seat)[:-1]
        steps = [*earlier[max(len(earlier) - turn.step, 0) :], (action, observation, reward)]
        first = turn.step - len(steps) + 1
        return Incident(
            faults,
            response,
            self.recipe.name,
            **circumstances(),
            episode=episode,
            action=action,
            env_action=env_action,
            observation=observation,
            reward=reward,
            terminated=bool(turn.terminated),
            truncated=bool(turn.truncated),
            recent=[Step(first + at, *step) for at, step in enumerate(steps)],
            options=self.options.pick(),
            _recipe={**self.recipe.as_dict(), "layers": self.layers},
            _log=self.journal.log(),
        )


def circumstances() -> dict[str, Any]:
    """The `time` and `versions` of an incident made now."""
    loaded = [name for name in _LIBRARIES if name in sys.modules]
    versions = {name: str(getattr(sys.modules[name], "__version__", "?")) for name in loaded}
    return {
        "time": datetime.datetime.now(datetime.timezone.utc).isoformat(),
        "versions": {"nanguard_env": __version__, "python": platform.python_version(), **versions},
    }
