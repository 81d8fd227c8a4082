"""The incident file. docs/format.md describes it; every released version must stay readable."""

import contextlib
import dataclasses
import hashlib
import io
import json
import os
import secrets
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..errors import NanGuardError
from ..faults import Fault
from ..origin import Origin
from ..readable import printable
from ..spaces import leaves
from ..values import Series, as_numbers, pack, unpack
from . import private, version_1, version_2
from .archive import MAX_BYTES, Archive, Refused, require, tuples
from .incident import TRANSITION, Incident, Step, is_local, replay_data
from .recording import DIGEST, Recording
from .redaction import redacted

FORMAT, VERSION = "nanguard_env incident", 3
_UPGRADES = {1: version_1.as_version_2, 2: version_2.as_version_3}
_PLAIN = {"response": str, "env_name": str, "time": str, "versions": dict, "episode": int}
_PLAIN |= {"terminated": bool, "truncated": bool, "options": dict}
_PACKED = {"recent": list, "history": dict}


def write(incident: Incident, file: IO[bytes]) -> None:
    """Write a whole incident, with its text."""
    np.savez(file, **_members(incident))


def whole_file(incident: Incident) -> bytes:
    """The bytes of one file that has all of a loaded incident."""
    if incident.path and not is_local(incident):  # it has no second part
        return incident.path.read_bytes()
    write(incident, data := io.BytesIO())
    return data.getvalue()


def write_public(incident: Incident, file: IO[bytes]) -> tuple[str, bytes]:
    """Write it without the user's text. Returns the key and the bytes of its private file.

    That file has the members that differ, and always the recipe, which says what code to run.
    """
    whole, public = _members(incident), _members(redacted(incident), id=secrets.token_hex(16))
    np.savez(file, **public)
    own = {k: v for k, v in whole.items() if "recipe_" in k or not _is_equal(v, public.get(k))}
    np.savez_compressed(data := io.BytesIO(), **own)
    return _key_of(public["header"].item()), data.getvalue()


def private_file(path: str | os.PathLike[str]) -> Path:
    """Where the text of this incident is, if this machine has it."""
    with zipfile.ZipFile(path) as file:
        return private.path_of(_key_of(Archive(file).header_text()))


def _key_of(header: bytes) -> str:
    """A header has a random id. One that somebody has changed finds no private file."""
    return hashlib.sha256(header).hexdigest()[:32]


def _is_equal(one: np.ndarray, other: np.ndarray | None) -> bool:
    return other is not None and one.shape == other.shape and one.tobytes() == other.tobytes()


def _members(incident: Incident, **more: str) -> dict[str, Any]:
    recipe, recording = replay_data(incident)
    values = {name: getattr(incident, name) for name in (*TRANSITION, "recent", "history")}
    series = {"values": Series.of([pack(values)]), "recipe": Series.of([pack(recipe)])}
    arrays: dict[str, Any] = {}
    header = {
        "format": FORMAT,
        "version": VERSION,
        "faults": [dataclasses.asdict(fault) for fault in incident.faults],
        **{name: getattr(incident, name) for name in (*_PLAIN, "total_steps", "withheld")},
        "advice": incident.advice,
        "learner": incident.learner,
        **more,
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
    for root in TRANSITION:  # once more, as ordinary arrays, for readers with only NumPy
        for name, leaf in leaves(values[root], root):
            if (array := as_numbers(leaf)) is not None and name.isprintable():
                arrays[name.replace("/", "_").replace("\\", "_")] = array
    text = json.dumps(header, default=lambda v: v.item() if isinstance(v, np.generic) else str(v))
    return {"header": np.array(text.encode()), **arrays}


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
        # A private file that is missing or damaged leaves the incident as others would see it.
        with contextlib.suppress(Exception), zipfile.ZipFile(private_file(path)) as own:
            return dataclasses.replace(_incident(Archive(file, own), path), _is_local=True)
        return _incident(Archive(file), path)


def _incident(archive: Archive, path: Path) -> Incident:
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
    for version in range(header["version"], VERSION):
        _UPGRADES[version](values, series)
    recipe = unpack(series["recipe"][0])
    recording: Recording | str = str(header["replay"].get("impossible"))
    if "impossible" not in header["replay"]:
        actions, marks, digests = series["actions"], series["marks"], archive.array("digests")
        guard = {"options": header["options"], "action_layers": recipe["layers"]}
        guard["states"], guard["conditions"] = (unpack(series["surroundings"][at]) for at in (0, 1))
        recording = Recording(actions, marks, digests, **header["replay"], **guard)
        require(digests.dtype == DIGEST and 0 < len(digests) <= len(recording), "digests")

    for name, kind in _PLAIN.items():
        require(isinstance(header[name], kind), name)
    for name, kind in _PACKED.items():
        require(isinstance(values[name], kind), name)
    require(isinstance(recipe, dict), "recipe")
    require(bool(header["faults"]), "faults")
    require(isinstance(header.get("total_steps"), int | None), "total_steps")
    learner = header.get("learner", {})
    require(all(isinstance(value, int | float) for value in learner.values()), "learner")
    return Incident(
        faults=[_fault(fault) for fault in header["faults"]],
        **{name: header[name] for name in _PLAIN},
        **{name: values[name] for name in TRANSITION},
        recent=[Step(*step) for step in values["recent"]],
        history=values["history"],
        path=path,
        total_steps=header.get("total_steps"),
        origin=None if header.get("origin") is None else _origin(header["origin"]),
        withheld=list(map(str, header.get("withheld", ()))),
        advice=str(header.get("advice", "")),
        learner=learner,
        _recipe=recipe,
        _recording=recording,
    )


def _fault(stored: dict[str, Any]) -> Fault:
    fault = Fault(**{name: tuples(value) for name, value in stored.items()})
    texts = fault.kind, fault.field, fault.detail, fault.term or ""
    numbers = fault.step, *(fault.index or ())
    require(all(type(v) is str for v in texts) and all(type(v) is int for v in numbers), "faults")
    return fault


def _origin(stored: dict[str, Any]) -> Origin:
    callers = [(str(file), int(line), str(text)) for file, line, text in stored.get("callers", ())]
    origin = dataclasses.replace(
        Origin(**stored), callers=callers, index=tuples(stored.get("index"))
    )
    texts = origin.kind, origin.explanation, origin.file or "", origin.source or ""
    require(all(type(v) is str for v in texts) and type(origin.inputs) is dict, "origin")
    return origin
