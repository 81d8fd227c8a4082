"""The incident file. docs/incidents.md describes it; every released version must stay readable."""

import dataclasses
import json
import os
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..checks import Fault
from ..errors import NanGuardError, printable
from ..spaces import leaves
from ..values import Series, as_numbers, pack, unpack
from .archive import MAX_BYTES, Archive, Refused, require, tuples
from .incident import Incident, Step, replay_data
from .origin import Origin
from .recipe import from_version_1
from .recording import DIGEST, Recording

FORMAT, VERSION = "nanguard_env incident", 2
_PLAIN = {"response": str, "env_name": str, "time": str, "versions": dict, "episode": int}
_PLAIN |= {"terminated": bool, "truncated": bool, "options": dict}
_PACKED = {"recent": list, "history": dict, "recipe": dict}
_TRANSITION = ("action", "env_action", "observation", "reward")


def write(incident: Incident, file: IO[bytes]) -> None:
    """Write an incident in the latest version of the format."""
    recipe, recording = replay_data(incident)
    values = {name: getattr(incident, name) for name in (*_TRANSITION, "recent", "history")}
    series = {"values": Series.of([pack({**values, "recipe": recipe})])}
    arrays: dict[str, Any] = {}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "faults": [dataclasses.asdict(fault) for fault in incident.faults],
        **{name: getattr(incident, name) for name in (*_PLAIN, "total_steps")},
        "origin": incident.origin and dataclasses.asdict(incident.origin),
    }
    if isinstance(recording, Recording):
        series.update(actions=recording.actions, marks=recording.marks)
        series["surroundings"] = Series.of(map(pack, (recording.states, recording.conditions)))
        arrays["digests"] = recording.digests
        header["replay"] = {"from_birth": recording.from_birth, "tracked": recording.tracked}
    else:
        header["replay"] = {"impossible": recording}
    header["forms"] = {name: one.forms for name, one in series.items()}
    for name, one in series.items():
        arrays[f"{name}_index"], arrays[f"{name}_data"] = one.index, one.data
    for root in _TRANSITION:  # once more, as ordinary arrays, for readers with only NumPy
        for name, leaf in leaves(values[root], root):
            if (array := as_numbers(leaf)) is not None and name.isprintable():
                arrays[name.replace("/", "_").replace("\\", "_")] = array
    text = json.dumps(header, default=lambda v: v.item() if isinstance(v, np.generic) else str(v))
    np.savez(file, header=np.array(text.encode()), **arrays)


def load(path: str | os.PathLike[str]) -> Incident:
    """Read an incident file. This runs nothing that the file names.

    Raises NanGuardError, naming the file, if it is missing, damaged, foreign or too new.
    """
    path = Path(path)
    try:
        return _read(path)
    except Refused as refusal:
        problem = str(refusal)
    except OSError as error:
        problem = "is a folder" if path.is_dir() else f"cannot be read: {error.strerror or error}"
    except Exception as error:  # damage can surface anywhere in zipfile, NumPy or our parsing
        problem = f"is damaged, or is not an incident file ({str(error)[:200]})"
    raise NanGuardError(printable(f"{path} {problem}."))


def _read(path: Path) -> Incident:
    if path.stat().st_size > MAX_BYTES:
        raise Refused(f"is larger than the {MAX_BYTES // 10**6} MB an incident may take")
    with zipfile.ZipFile(path) as file:
        archive = Archive(file)
        header = archive.header()
        if not isinstance(header, dict) or header.get("format") != FORMAT:
            raise Refused("is not an incident file: its header is another program's")
        if header["version"] > VERSION:
            raise Refused(
                f"has format version {header['version']}, newer than the {VERSION} that this "
                "release reads: upgrade nanguard_env"
            )
        series = {name: archive.series(name, forms) for name, forms in header["forms"].items()}
        values = unpack(series["values"][0])
        recording: Recording | str = str(header["replay"].get("impossible"))
        if "impossible" not in header["replay"]:
            actions, marks, digests = series["actions"], series["marks"], archive.array("digests")
            guard = {"options": header["options"], "action_layers": values["recipe"]["layers"]}
            if header["version"] > 1:
                guard["states"], guard["conditions"] = (
                    unpack(series["surroundings"][at]) for at in (0, 1)
                )
            recording = Recording(actions, marks, digests, **header["replay"], **guard)
            require(digests.dtype == DIGEST and 0 < len(digests) <= len(recording), "digests")

    for name, kind in _PLAIN.items():
        require(isinstance(header[name], kind), name)
    for name, kind in _PACKED.items():
        require(isinstance(values[name], kind), name)
    require(bool(header["faults"]), "faults")
    require(isinstance(header.get("total_steps"), int | None), "total_steps")
    return Incident(
        faults=[_fault(fault) for fault in header["faults"]],
        **{name: header[name] for name in _PLAIN},
        **{name: values[name] for name in _TRANSITION},
        recent=[Step(*step) for step in values["recent"]],
        history=values["history"],
        path=path,
        total_steps=header.get("total_steps"),
        origin=None if header.get("origin") is None else _origin(header["origin"]),
        _recipe=values["recipe"] if header["version"] > 1 else from_version_1(values["recipe"]),
        _recording=recording,
    )


def _fault(stored: dict[str, Any]) -> Fault:
    fault = Fault(**{name: tuples(value) for name, value in stored.items()})
    texts = fault.kind, fault.field, fault.detail, fault.term or ""
    numbers = fault.step, *(fault.index or ())
    require(all(type(v) is str for v in texts) and all(type(v) is int for v in numbers), "faults")
    return fault


def _origin(stored: dict[str, Any]) -> Origin:
    origin = Origin(**stored)
    texts = origin.kind, origin.explanation, origin.file or "", origin.source or ""
    require(all(type(v) is str for v in texts) and type(origin.inputs) is dict, "origin")
    return origin
