"""Acting on a library once the script has imported it, and loading our own parts on first use."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .. import ledger

Action = Callable[[Any], None]


def after_import(actions: Mapping[str, Action]) -> None:
    """Call each action with the module of its name."""
    sys.meta_path.insert(0, _Finder(actions))
    for name in [name for name in actions if name in sys.modules]:  # as by a .pth file
        actions[name](sys.modules[name])


@functools.cache
def our_module(name: str) -> Any:
    """One of this folder; or None in a Python that lacks what it needs, such as Gymnasium 1.0."""
    try:
        return importlib.import_module(f".{name}", __package__)
    except Exception as error:
        reason = f"nanguard_env does not load there ({type(error).__name__}: {error})."
        ledger.enter(unguarded={f"what runs in {sys.executable}": reason})
        return None


class _Finder:
    """It leaves the finding to the others."""

    def __init__(self, actions: Mapping[str, Action]) -> None:
        self._actions, self._is_asking = actions, set[str]()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._actions or name in self._is_asking:  # another hook may ask us back
            return None
        self._is_asking.add(name)
        try:
            finders = (one for one in sys.meta_path if hasattr(one, "find_spec"))
            spec = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            self._is_asking.remove(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._actions[name])  # type: ignore[assignment]
        return spec


class _Loader:
    """The module itself keeps its true loader."""

    def __init__(self, loader: Any, action: Action) -> None:
        self._loader, self._action = loader, action

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = module.__spec__.loader = self._loader  # type: ignore[union-attr]
        self._loader.exec_module(module)
        self._action(module)
