"""Letting an env's own attributes show through our wrappers and adapters."""

from collections.abc import Collection
from typing import Any


class Transparent:
    """A wrapper through which the env's own attributes are read and set, as they were bare.

    It keeps those that it has itself, and so all that it sets before `_become_transparent`.
    """

    _is_transparent = False
    _envs_own: Collection[str] = ()  # written to the env, although the wrapper's class has them

    def _beneath(self) -> object:
        return self.env

    def _become_transparent(self) -> None:
        self._is_transparent = True

    def __getattr__(self, name: str) -> Any:
        if not self._is_transparent or name.startswith("__"):  # copy and pickle ask for those
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._beneath(), name)

    def __setattr__(self, name: str, value: object) -> None:
        if self._passes_on(name):
            setattr(self._beneath(), name, value)
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if self._passes_on(name):
            delattr(self._beneath(), name)
        else:
            super().__delattr__(name)

    def _passes_on(self, name: str) -> bool:
        if not self._is_transparent or name in vars(self):
            return False
        # A wrapper's read-only property, such as `render_mode`, only shows the env's attribute.
        member = getattr(type(self), name, None)
        only_shows = isinstance(member, property) and member.fset is None
        return only_shows or name in self._envs_own or not hasattr(type(self), name)
