"""Puts the stand-ins in place, also in modules that are imported later, and takes them away."""

import contextlib
import functools
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from ...patches import replaced
from ...user_code import is_library
from .stand_ins import STAND_INS
from .writers import WRITERS

_TABLE = WRITERS | STAND_INS


class _Patches:
    """On `sys.meta_path` it hears of each import, and finds nothing itself."""

    def __init__(self) -> None:
        self._undo, self._old_modules = contextlib.ExitStack(), set(sys.modules)
        self._stand_ins: dict[int, Any] = {}  # by the id of the original
        # Python writes __pycache__ through functions that cannot be redirected.
        self._undo.enter_context(replaced(sys, "dont_write_bytecode", True))
        for name in _TABLE:
            self._patch(name, sys.modules.get(name))
        _swap_aliases(self._stand_ins, set())
        sys.meta_path.insert(0, self)

    def close(self) -> None:
        sys.meta_path.remove(self)
        self._undo.close()
        originals = {id(one): _original(one) for one in self._stand_ins.values()}
        _swap_aliases(originals, set(sys.modules) - self._old_modules)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _TABLE:
            return None
        finders = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec: Any = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        if spec and spec.loader and not isinstance(spec.loader, type):  # a loader of its own
            spec.loader.exec_module = functools.partial(self._load, name, spec.loader)
        return spec

    def _load(self, name: str, loader: Any, module: ModuleType) -> None:
        del loader.exec_module
        loader.exec_module(module)
        self._patch(name, module)

    def _patch(self, name: str, module: ModuleType | None) -> None:
        for dotted, wrap in _TABLE[name].items() if module else ():
            holder, _, attribute = dotted.rpartition(".")
            owner = vars(module).get(holder) if holder else module
            original = getattr(owner, attribute, None)
            if original is not None and original not in self._stand_ins.values():
                stand_in = self._stand_ins.setdefault(id(original), wrap(original))
                vars(stand_in)["original"] = original
                self._undo.enter_context(replaced(owner, attribute, stand_in))


def _original(stand_in: Any) -> Any:
    return vars(stand_in)["original"]


def _swap_aliases(by_id: dict[int, Any], libraries: set[str]) -> None:
    """As from `from os import remove`, in the user's modules and the named ones."""
    for name, module in list(sys.modules.items()):
        space = vars(module) if isinstance(module, ModuleType) else {}
        file = space.get("__file__")
        if name in libraries or name == "__main__" or (type(file) is str and not is_library(file)):
            space |= {k: by_id[id(v)] for k, v in list(space.items()) if id(v) in by_id}


_lock = threading.Lock()
_users: list[_Patches] = []  # the same object, once for each shield


def patch() -> None:
    """Until the process exits."""
    with _lock:
        _users.append(_users[0] if _users else _Patches())


@contextlib.contextmanager
def patched() -> Iterator[None]:
    """Several threads may ask for this at once."""
    patch()
    try:
        yield
    finally:
        with _lock:
            patches = _users.pop()
            if not _users:
                patches.close()
