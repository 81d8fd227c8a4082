"""Turns a fault, and the journal behind it, into a file."""

import datetime
import os
import platform
import shlex
import subprocess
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
from .journal import Journal, Log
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
        self._journal, self._options, self._layers = journal, options, layers
        self._latest: dict[tuple[str, str], str] = {}

    def record(self, turns: list[Turn], response: str, episode: int) -> str | None:
        fatal = response == "raised"
        found = [(turn, fault) for turn in turns for fault in turn.faults]
        chosen = next((pair for pair in found if self.folder.admits(pair[1], fatal)), None)
        if chosen is None:
            return None
        turn, fault = chosen
        faults = [fault, *(other for _, other in found if other is not fault)]
        try:
            path = self.folder.save(self._incident(turn, faults, response, episode))
        except Warning:
            raise
        except Exception as error:  # an env can return anything, and the run matters more
            warn(f"No incident was written, because recording it failed: {error!r}")
            return None
        if path:
            self._latest[fault.kind, fault.field] = path
        return path

    def pointer(self, fault: Fault, path: str | None) -> str:
        lead, path = "Incident" if path else "An earlier one", path or self._earlier(fault)
        if path is None:
            return f"No incident was written for it: see those in {self.folder.directory}"
        if not isinstance(self._journal, Journal):
            return f"{lead}: {path}\nNext: nanguard show {quoted(path)}"
        flag = f" {self.recipe.env_flag}" if self.recipe.needs_env_flag else ""
        return f"{lead}: {path}\nNext: nanguard replay {quoted(path)}{flag}"

    def _earlier(self, fault: Fault) -> str | None:
        return self._latest.get((fault.kind, fault.field))

    def _incident(self, turn: Turn, faults: list[Fault], response: str, episode: int) -> Incident:
        action = thaw(turn.action)
        env_action = None if faults[0].side == "policy" else action
        if env_action is not None and turn.seat.to_env is not None:
            env_action = turn.seat.to_env(action)
        observation, reward = turn.raw
        earlier = self._journal.lead_up(turn.seat)[:-1]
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
            options=self._options.pick(),
            _recipe={**self.recipe.as_dict(), "layers": self._layers},
            _log=self._journal.log(),
        )


def circumstances() -> dict[str, Any]:
    """The `time` and `versions` of an incident made now."""
    loaded = [name for name in _LIBRARIES if name in sys.modules]
    versions = {name: str(getattr(sys.modules[name], "__version__", "?")) for name in loaded}
    return {
        "time": datetime.datetime.now(datetime.timezone.utc).isoformat(),
        "versions": {"nanguard_env": __version__, "python": platform.python_version(), **versions},
    }


def quoted(path: object) -> str:
    """A path as one shell argument."""
    return subprocess.list2cmdline([str(path)]) if os.name == "nt" else shlex.quote(str(path))
