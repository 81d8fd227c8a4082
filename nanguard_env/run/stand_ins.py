"""Coming between an env and its callers, in its own class, so that its type stays as it is."""

import contextlib
import copy
import functools
import types
import weakref
from typing import Any, NamedTuple

from ..patches import StandIn
from .calls import Call, running
from .imports import our_module


class Family(NamedTuple):
    """The classes of one library's envs."""

    methods: tuple[str, ...]
    is_batch: bool = False
    bases: tuple[type, ...] = (object,)  # whose own methods do no work, and are left alone


# The modules of classes that only translate for another env, and have no base class in common.
_ADAPTERS = "nanguard_env.adapters.", "ray.rllib.env.wrappers.pettingzoo_env"
families: weakref.WeakKeyDictionary[type, Family] = weakref.WeakKeyDictionary()


class Method(StandIn):
    """It takes only an env's outermost call. The class, a pickle and any inner call get its own."""

    def __init__(self, name: str, original: Any) -> None:
        functools.update_wrapper(self, original, updated=())
        self.__name__, self.original = name, original

    def __get__(self, env: object, kind: type | None = None) -> Any:
        call = running.call
        if env is not None:
            if call is None:
                return types.MethodType(self, env)
            if call.awaited is self and call.env is env:
                is_plain_step = self.__name__ == "step" and len(call.args) == 1
                return call.make if is_plain_step else call.with_signature()
        return self.original.__get__(env, kind)

    def __call__(self, env: Any, /, *args: object, **keywords: object) -> Any:
        kind, name = type(env), self.__name__
        # The guard would call an overriding method, which may have called this through `super`.
        is_top = kind.__dict__.get(name) is self or getattr(kind, name) is self.original
        if is_top and running.call is None:
            try:
                keeper = env.__dict__.keeper
            except AttributeError:  # it is new, or only shares a base class with an env
                module = our_module("keeper") if kind in families else None
                keeper = module and module.keeper_of(env)
            if keeper:
                way = keeper.build if name == "__init__" else keeper.way
                return way(Call(env, self, args, keywords))
        return self.original.__get__(env, kind)(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["original"], name)  # such as __code__, which libraries read

    def __reduce__(self) -> tuple[object, ...]:
        return copy.copy, (self.original,)  # cloudpickle copies a script's classes whole


class _New:
    """A `__new__` for a base class. A class is whole by then, even one that a worker has loaded."""

    def __init__(self, base: type, family: Family, but: tuple[type, ...]) -> None:
        self._base, self._family, self._but = base, family, but
        self._own = vars(base).get("__new__")

    def __get__(self, env: object, owner: type) -> Any:
        init = owner.__init__  # type: ignore[misc]
        new = functools.partial(self._new)
        # So that the class's signature stays that of its __init__.
        vars(new)["__wrapped__"] = (lambda self: None) if init is object.__init__ else init
        return new

    def take(self, kind: type) -> None:
        if not issubclass(kind, self._but) and not kind.__module__.startswith(_ADAPTERS):
            stand_in_for(kind, self._family)

    def _new(self, kind: Any, /, *args: object, **keywords: object) -> Any:
        self.take(kind)
        new = self._own or super(self._base, kind).__new__  # type: ignore[arg-type]
        if new is not object.__new__:
            return new(kind, *args, **keywords)
        has_only_ours = isinstance(kind.__new__, functools.partial)
        if (args or keywords) and has_only_ours and kind.__init__ is object.__init__:
            raise TypeError(f"{kind.__name__}() takes no arguments")
        return new(kind)


def watch_subclasses(base: Any, family: Family, but: tuple[type, ...] = ()) -> None:
    """Stand in for the methods of the class and each subclass, when an object of it is made."""
    if isinstance(vars(base).get("__new__"), _New):  # `gym` may be Gymnasium by another name
        return
    new, own = _New(base, family, but), vars(base).get("__init_subclass__")

    def init_subclass(kind: Any, **keywords: object) -> None:
        """Another `__new__` may never call ours, as with EnvPool's compiled classes."""
        (own.__get__(None, kind) if own else super(base, kind).__init_subclass__)(**keywords)
        if not isinstance(kind.__new__, functools.partial):
            new.take(kind)

    base.__new__, base.__init_subclass__ = new, classmethod(init_subclass)


def stand_in_for(kind: type, family: Family) -> None:
    """Replace each method in the class that defines it. A class may be of several families."""
    if (known := families.get(kind, family)) != family:
        methods = tuple(dict.fromkeys(known.methods + family.methods))
        bases = tuple(dict.fromkeys(known.bases + family.bases))
        family = Family(methods, known.is_batch or family.is_batch, bases)
    families[kind] = family
    for name in ("__init__", *family.methods):
        owner = next((one for one in kind.__mro__ if name in vars(one)), object)
        if owner in family.bases or isinstance(own := vars(owner)[name], Method):
            continue
        if callable(own) and hasattr(own, "__get__"):
            for holder in (owner, kind):  # a compiled class cannot be changed
                with contextlib.suppress(TypeError, AttributeError):
                    setattr(holder, name, Method(name, own))
                    break
