"""Keeping something with an env, where no `vars`, copy or pickle shows it.

A guard holds its env, so a table of guards would keep every env alive for good.
"""

from typing import Any


class _Attributes(dict):
    """Takes the place of an env's `__dict__`."""

    __slots__ = ("keeper",)
    keeper: Any

    @property
    def guard(self) -> object:
        """For `stack.guard_on`."""
        return self.keeper.guard

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def keep_beside(env: object, keeper: object) -> bool:
    """From now on it is `vars(env).keeper`. Returns whether the env has allowed that."""
    if type(own := getattr(env, "__dict__", None)) is not dict:
        return False
    attributes = _Attributes(own)
    attributes.keeper = keeper
    try:
        object.__setattr__(env, "__dict__", attributes)
    except (TypeError, AttributeError):
        return False
    return True
