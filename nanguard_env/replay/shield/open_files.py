"""Files and databases that stay open across the start or the end of a function's shield."""

import contextlib
import gc
import io
import logging
import os
import shutil
import stat
import sys
import tempfile
import types
from collections.abc import Iterator, Mapping
from typing import Any

from ...capture.code import Code
from ...stack import is_a, is_env, layers
from ...user_code import UserCode
from .sqlite import rolled_back
from .state import Shield, current, unshielded

_MAX_OBJECTS, _MAX_ITEMS = 2000, 300
_NOT_ENTERED = type | types.ModuleType | types.FunctionType | types.FrameType | logging.Filterer


def take_over(*things: object) -> None:
    """Shield what these envs, classes or functions have open already, also in their globals.

    What they open later, and keep, is taken from them when the shield ends.
    """
    if not (shield := current()) or shield.lasts_to_exit:
        return
    spaces, values = _shared_by(things)
    with unshielded():
        for one in _reachable([*things, *values]):
            if type(one) is dict and len(one) <= _MAX_ITEMS:
                spaces.append(one)
            elif (path := _written_path(one)) and not shield.mirror.allows(path):
                _divert(shield, one, path)
    for space in spaces:
        shield.undo.callback(_take_back, shield, space, dict(_items(space)))


def _reachable(roots: list[Any]) -> list[Any]:
    """The nearest objects that they hold."""
    found = {id(one): one for one in roots}
    for one in (queue := list(found.values())):
        is_large = isinstance(one, dict | list | tuple | set) and len(one) > _MAX_ITEMS
        if len(queue) < _MAX_OBJECTS and not (is_large or issubclass(type(one), _NOT_ENTERED)):
            own = [vars(one)] if type(one).__dictoffset__ else []
            new = {id(part): part for part in own + gc.get_referents(one) if id(part) not in found}
            found |= new
            queue += new.values()
    return queue


def _shared_by(things: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """The modules' dicts and the classes that their code uses, and the values that it names."""
    kinds = [type(layer) for one in things if is_env(one) for layer in layers(one)]
    code = Code({"self": None}, UserCode(None))
    code.include([*things, *kinds])
    modules = {id(one.__globals__): one.__globals__ for one in code.functions}.values()
    # `shared` leaves out what can be called, as a connection and a cache can.
    values = [one.__globals__.get(name) for one in code.functions for name in one.__code__.co_names]
    for holder, key in code.shared.values():
        values.append(holder[key] if isinstance(holder, dict) else getattr(holder, key))
    return [*modules, *code.classes.values()], values


def _written_path(thing: Any) -> str | None:
    """That of a file or a database that is open for writing."""
    with contextlib.suppress(Exception):  # it is closed, has no descriptor, or is another thread's
        if is_a(thing, "sqlite3", "Connection"):
            return thing.execute("pragma database_list").fetchall()[0][2]
        if is_a(thing, "h5py", "File"):
            return thing.filename if thing.mode != "r" else None
        if isinstance(thing, io.IOBase) and thing.writable() and not _is_for_output(thing):
            return str(thing.name)  # type: ignore[attr-defined]
    return None


def _is_for_output(file: io.IOBase) -> bool:
    is_standard = file.fileno() <= 2 or file in (sys.stdout, sys.stderr)
    return is_standard or not stat.S_ISREG(os.fstat(file.fileno()).st_mode)


def _divert(shield: Shield, thing: Any, path: str) -> None:
    key = thing.fileno() if isinstance(thing, io.IOBase) else id(thing)
    if key in shield.diverted:
        return
    shield.diverted.add(key)
    if isinstance(thing, io.IOBase):
        shield.undo.enter_context(_writing_to_scratch(thing, shield.mirror.temporary))
    elif is_a(thing, "sqlite3", "Connection"):
        shield.undo.enter_context(rolled_back(thing))
    else:
        shield.stop(f"write to {path}, which it had open before the call")


@contextlib.contextmanager
def _writing_to_scratch(file: Any, folder: str) -> Iterator[None]:
    """Its descriptor is replaced, since a csv writer holds the file's own method."""
    file.flush()
    descriptor = file.fileno()
    position, real = os.lseek(descriptor, 0, os.SEEK_CUR), os.dup(descriptor)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as copy:
        if file.readable():
            os.lseek(real, 0, os.SEEK_SET)
            with open(real, "rb", closefd=False) as original:
                shutil.copyfileobj(original, copy)
        copy.seek(position)
        os.dup2(copy.fileno(), descriptor, inheritable=False)
    try:
        yield
    finally:
        if not file.closed:
            file.flush()
            os.lseek(real, position, os.SEEK_SET)
            os.dup2(real, descriptor, inheritable=False)
            file.seek(position)  # or it goes by the position that it remembers
        os.close(real)


def _take_back(shield: Shield, space: Any, before: dict[Any, Any]) -> None:
    """Or the run that follows would go on writing to a scratch folder that is gone."""
    for key, value in list(_items(space).items()):
        if key in before and before[key] is value:
            continue
        paths = filter(None, map(_written_path, _reachable([value])))
        if not any(path.startswith(shield.mirror.scratch) for path in paths):
            continue
        if isinstance(space, dict) and key in before:
            space[key] = before[key]
        elif isinstance(space, dict):
            del space[key]
        elif key in before:
            setattr(space, key, before[key])
        else:
            delattr(space, key)


def _items(space: Any) -> Mapping[Any, Any]:
    return space if isinstance(space, dict) else vars(space)
