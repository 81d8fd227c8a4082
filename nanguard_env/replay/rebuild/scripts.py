"""Takes an env out of a script, running only the statements that it needs."""

import contextlib
import copy
import re
import sys
import traceback
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym

from ...capture import SCRIPT_PREFIX
from ...errors import NanGuardError
from .closing import collect_released
from .slicing import Slicer
from .statements import Statement

Data = dict[str, Any]
_scripts: dict[Path, tuple[object, "Script"]] = {}  # with what each was made from
_folders: list[str] = []  # those that we have put on `sys.path`


class Script:
    """A module that grows by what is asked of it. If this process has run the file, that is it."""

    def __init__(self, path: Path, source: bytes, argv: Sequence[str], recorded: Data) -> None:
        self._path, self._argv, self._recorded = path, [str(path), *argv], recorded
        try:
            self.slicer = Slicer(source, str(path), recorded)
        except SyntaxError as error:
            raise NanGuardError(
                f"{path}:{error.lineno} is not valid Python: {error.msg}."
            ) from None
        self._done: set[Statement] = set()
        self._tried: set[Statement] = set()  # these may have failed
        self._ids: dict[str, tuple[Any, Any]] = {}  # each with its spec before, and the script's
        self._whole = _loaded(path)
        self._module = self._whole or self._new_module()

    def get(self, name: str) -> Any:
        """What the script calls by this name, or None."""
        if not self._whole:
            self._run(name)
        return getattr(self._module, name, None)

    def remade(self, name: str) -> Any:
        """A new value of a variable."""
        if not self._whole:
            vars(self._module).pop(name, None)
            collect_released()
        self._done -= {one for one in self._done if name in one.binds | one.changes}
        self._tried -= {one for one in self._tried if name in one.binds | one.changes}
        return self.get(name)

    def register(self) -> None:
        """Register the ids that the script does."""
        if not self._whole:
            self._run(None)

    def forget(self) -> None:
        """The ids that it has registered go too, as they would make envs of its classes."""
        for key, (before, registered) in self._ids.items():
            if gym.registry.get(key) is registered:
                del gym.registry[key]
                if before:
                    gym.registry[key] = before
        if not self._whole:
            sys.modules.pop(self._module.__name__, None)

    def _run(self, name: str | None) -> None:
        chosen, optional = self.slicer.choose(name)
        space = vars(self._module)
        unbound = set(self._recorded).difference(*(one.binds for one in chosen))
        space |= {key: self._recorded[key] for key in unbound - set(space)}
        past = self._done | (self._tried & optional)
        chosen = [one for one in chosen if one not in past or one.is_import]
        tree = self.slicer.module_of(chosen, optional)
        code = compile(tree, self._path, "exec", dont_inherit=True)
        known = dict(gym.registry)
        with self._as_script():
            exec(code, space)
        self._done |= set(chosen) - optional
        self._tried |= optional
        for key in self.slicer.unsteady_names() & set(self._recorded):
            if isinstance(space.get(key), dict) and isinstance(self._recorded[key], dict):
                space[key] |= self._recorded[key] | space[key]  # the keys that training added
        for spec in [spec for key, spec in gym.registry.items() if known.get(key) is not spec]:
            module, _, creator = str(spec.entry_point).partition(":")
            if module in ("__main__", self._path.stem, self._module.__name__):
                spec.entry_point = self.get(creator)  # importing it would run all of it
            if getattr(spec.entry_point, "__module__", None) == self._module.__name__:
                self._ids[spec.id] = known.get(spec.id), spec

    @contextlib.contextmanager
    def _as_script(self) -> Iterator[None]:
        argv, sys.argv = sys.argv, list(self._argv)
        try:
            yield
        except SystemExit as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame for frame in frames if frame.filename == str(self._path)][-1]
            raise NanGuardError(
                f"The env depends on `{own.line}` at {own.filename}:{own.lineno}, which exits. "
                "Give the script's options defaults, or pass them to the env as arguments."
            ) from None
        finally:
            sys.argv = argv

    def _new_module(self) -> types.ModuleType:
        module = types.ModuleType(SCRIPT_PREFIX + re.sub(r"\W", "_", self._path.stem))
        module.__file__, sys.modules[module.__name__] = str(self._path), module
        root, packages = self._path.parent, list[str]()
        while root.name and (
            (root / "__init__.py").is_file() or len(packages) < self.slicer.import_level
        ):
            root, packages = root.parent, [root.name, *packages]
        module.__package__ = ".".join(packages)
        look_in(str(root), first=True)  # as for `python script.py`, or `python -m`
        look_in(str(self._path.parent))
        return module


def look_in(folder: str, first: bool = False) -> None:
    """Let imports find the modules in it, until the scripts are forgotten."""
    if folder not in sys.path:
        sys.path.insert(0 if first else len(sys.path), folder)
        _folders.append(folder)


@contextlib.contextmanager
def forgetting_scripts() -> Iterator[None]:
    """Afterwards, nothing is left of the scripts that were run in part."""
    old_scripts, old_folders = set(_scripts), len(_folders)
    try:
        yield
    finally:
        for path in set(_scripts) - old_scripts:
            _scripts.pop(path)[1].forget()
        sys.path[:] = [folder for folder in sys.path if folder not in _folders[old_folders:]]
        del _folders[old_folders:]


def script_at(path: Path, argv: Sequence[str] = (), globals_: Data | None = None) -> Script:
    """The script as it is on disk now. `globals_` are recorded ones, such as `train.LEAK`."""
    if not path.is_file():
        raise NanGuardError(f"There is no script {path}.")
    path = path.resolve()
    labelled = ((*label.rpartition("."), value) for label, value in (globals_ or {}).items())
    recorded = {name: value for stem, _, name, value in labelled if stem == path.stem}
    source = path.read_bytes()
    version = source, tuple(argv), repr(recorded)
    if path not in _scripts or _scripts[path][0] != version:
        _scripts[path] = version, Script(path, source, argv, copy.deepcopy(recorded))
    return _scripts[path][1]


def unsteady_names() -> set[str]:
    """The names in the scripts in use that may well have another value in another run."""
    return set().union(*(script.slicer.unsteady_names() for _, script in _scripts.values()))


def _loaded(path: Path) -> types.ModuleType | None:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        is_alike = isinstance(file, str) and file.endswith(path.name)
        if is_alike and not name.startswith(SCRIPT_PREFIX) and Path(str(file)).resolve() == path:
            return module
    return None
