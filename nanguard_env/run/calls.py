"""A script's call of an env, on its way through a guard."""

import functools
import threading
from typing import Any

UNMADE = object()


class _Thread(threading.local):
    call: Any = None  # the outermost call of an env that is under way
    met: list[Any] | None = None  # the envs that a batch calls, while it is being looked at


running = _Thread()


class Call:
    """The guard gets `make` in place of the env's method, which so has the script's own arguments.

    It keeps what came of that, so that the script can have it whatever the guard makes of it.
    """

    result: Any = UNMADE
    error: Exception | None = None
    takes_guards_arguments = False

    def __init__(self, env: Any, method: Any, args: Any, keywords: Any) -> None:
        self.env, self.method, self.args, self.keywords = env, method, args, keywords
        self.awaited = method  # None, once the env has been called

    @property
    def function(self) -> Any:
        """The env's own method."""
        return self.method.original.__get__(self.env)

    def make(self, *args: object, **keywords: object) -> Any:
        self.awaited = None
        if not self.takes_guards_arguments:
            args, keywords = self.args, self.keywords
        if self.result is UNMADE:
            try:
                self.result = self.method.original.__get__(self.env)(*args, **keywords)
            except Exception as error:
                self.error = error
                raise
        return self.result

    def with_signature(self) -> Any:
        """`make`, for a guard that reads the names of the env's parameters."""
        make = functools.partial(self.make)
        vars(make)["__wrapped__"] = self.function
        return make

    def bare(self) -> Any:
        """What the env makes of it, with no guard on this env or on any that it holds."""
        if self.error is not None:
            raise self.error
        outer, running.call, self.takes_guards_arguments = running.call, self, False
        try:
            return self.make()
        finally:
            running.call = outer

    @property
    def has_wrong_arguments(self) -> bool:
        """Whether it has failed before the env's code began."""
        top = self.error.__traceback__ if self.error else None
        while top and top.tb_next:
            top = top.tb_next
        is_ours = top is not None and top.tb_frame.f_code.co_filename == __file__
        return is_ours and isinstance(self.error, TypeError)
