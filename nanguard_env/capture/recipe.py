"""How to build an env again: plain data, taken when the guard is made."""

import contextlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any

import gymnasium as gym

from ..known_wrappers import ONLOOKERS
from ..libraries.gymnasium import saved_arguments, saved_positions, step_limit
from ..stack import innermost, is_a, is_shim, layers
from ..values import pack
from .arguments import SECRET, is_secret, is_stored, stored, stored_arguments
from .call_sites import Arguments, Callers
from .definitions import definitions_of
from .places import folder_of, is_importable, place_of, script_path, source_file


def significant_wrappers(env: object) -> list[Any]:
    """The wrappers that can change what the env does, innermost first."""
    wrappers = reversed(list(layers(env))[:-1])
    return [w for w in wrappers if type(w).__name__ not in ONLOOKERS and not is_shim(w)]


class Recipe:
    """The id or class of an env, its arguments, and its wrappers with theirs."""

    def __init__(self, env: object, action_layers: list[str] | None = None) -> None:
        self.layers = action_layers  # our own, between the env and its CheckFinite, if it has one
        stack = [base := innermost(env), *significant_wrappers(env)]
        self._kinds = list(map(type, stack))
        spec = getattr(base, "spec", None)
        spec = spec if isinstance(spec, gym.envs.registration.EnvSpec) else None
        self.name: str = spec.id if spec else type(base).__name__
        self.id = spec.id if spec else None
        self.base, *self.wrappers = map(_part, stack)
        self.modules: list[str] = []  # to import first, because they register the id
        self.args = [stored(value) for value in saved_positions(base)]
        if spec and spec.entry_point is not None:
            self.args, self.base["kwargs"] = [], stored_arguments(spec.kwargs)
            if isinstance(spec.entry_point, str):
                self.base["entry_point"] = spec.entry_point
            else:
                self.base |= place_of(spec.entry_point)
        self._factory: dict[str, Any] | None = None
        self._is_named = self._was_touched = self._is_recovered = False

    def __deepcopy__(self, memo: object) -> "Recipe":
        return self  # a copy of the env was made in the same way

    def recover(self, env: object) -> None:
        """Find what the layers did not keep. Call this while the guard is being made."""
        if self._is_recovered:
            return
        callers, stack = Callers(), [innermost(env), *significant_wrappers(env)]
        for layer, part in zip(stack, [self.base, *self.wrappers], strict=True):
            if part["kwargs"] is None:
                with contextlib.suppress(Exception):  # the run matters more
                    part |= _recovered(layer, callers.arguments_of(type(layer)))
        with contextlib.suppress(Exception):
            self._was_touched = callers.have_touched(env)
            if not self._is_named and (factory := callers.factory()):
                script = script_path(factory.file)
                target = f"{script}:{factory.name}" if script else factory.name
                kwargs, links = _with_links(factory.arguments)
                self._factory = {"target": target, "kwargs": kwargs, "links": links}
                self._factory["definitions"] = definitions_of(factory.file, factory.name).as_array()

    def built_by(self, env: object, call: Arguments | None, was_touched: bool) -> None:
        """For a guard that is beneath all wrappers, and was made by no call in the script."""
        self._was_touched, self._is_recovered = was_touched, True
        if self.base["entry_point"].rpartition(":")[2] != type(env).__qualname__:
            # Its id stands for a function, which may add wrappers.
            self.name, self.id, self.base = type(env).__name__, None, _part(env)
            self.args = [stored(value) for value in saved_positions(env)]
        if self.base["kwargs"] is None:
            with contextlib.suppress(Exception):  # the run matters more
                self.base |= _recovered(env, call)

    def named_as(self, name: str, kwargs: dict[str, Any] | None = None) -> None:
        """Supply the name by which the user asked for the env, which a spec does not keep whole."""
        module, _, rest = name.rpartition(":")
        if module and str(self.id).startswith(rest) and not module.endswith(".py"):
            self.modules.append(module)
        elif module:
            self._factory = {"target": name, "kwargs": stored_arguments(kwargs or {})}
            self._factory["definitions"] = definitions_of(source_file(module), rest).as_array()
            self._is_named = True

    def built_with(self, *args: object, **kwargs: object) -> None:
        """Supply the arguments of an env that did not keep them."""
        self.args = [stored(value) for value in args]
        self.base |= {"kwargs": stored_arguments(kwargs), "guessed": {}, "links": {}}

    @property
    def _is_complete(self) -> bool:
        """Whether replay can build the same env from its classes alone."""
        return all(
            part["kwargs"] is not None
            and is_stored(part["kwargs"])
            and "<" not in part["entry_point"]
            for part in (self.base, *self.wrappers)
        )

    def as_dict(self) -> dict[str, Any]:
        parts = self.base, *self.wrappers
        has_factory = self._factory is not None and is_stored(self._factory["kwargs"])
        needs_factory = self._is_named or (has_factory and not self._is_complete)
        target = self._factory["target"] if self._factory and needs_factory else ""
        scripts = [part["script"] for part in parts if not is_importable(part["entry_point"])]
        in_notebook = any(
            p["entry_point"].startswith("__main__:") and not p["script"] for p in parts
        )
        name = target if target.isidentifier() else self.base["entry_point"].rpartition(":")[2]
        return {
            **self.base,
            **{key: getattr(self, key) for key in ("id", "modules", "args", "wrappers", "layers")},
            "class": self._kinds[0].__name__,
            "folders": sorted(set(map(folder_of, self._kinds)) - {"."}),
            "was_touched": self._was_touched,
            "factory": self._factory,
            "needs_factory": needs_factory,
            "notebook_name": name if in_notebook or target.isidentifier() else None,
            "argv": _arguments() if scripts or target or any(p["links"] for p in parts) else [],
        }


def _known_arguments(layer: object) -> dict[str, Any] | None:
    """The arguments that the layer was built with, or None if nobody kept them."""
    if isinstance(layer, gym.wrappers.TimeLimit) or is_a(layer, "gym.wrappers", "TimeLimit"):
        return {"max_episode_steps": step_limit(layer)}
    if (saved := saved_arguments(layer)) is not None:
        return stored_arguments({name: value for name, value in saved.items() if name != "env"})
    init = type(layer).__init__
    parameters = [] if init is object.__init__ else list(inspect.signature(init).parameters)[1:]
    return None if set(parameters) - {"env", "aec_env", "parallel_env", "render_mode"} else {}


def _part(layer: object) -> dict[str, Any]:
    return {**place_of(type(layer)), "kwargs": _known_arguments(layer), "guessed": {}, "links": {}}


def _recovered(layer: object, call: Arguments | None) -> dict[str, Any]:
    """Arguments that the call does not give are guessed, from attributes of the same name."""
    parameters = dict(inspect.signature(type(layer)).parameters)
    inner = [next(iter(parameters))] if layer is not innermost(layer) else []
    kwargs, links = _with_links(call, inner) if call else ({}, {})
    lost = [name for name, value in kwargs.items() if not is_stored(value)]
    if call and not lost:
        return {"kwargs": kwargs, "links": links}
    own = vars(layer)
    for name in lost if call else parameters:
        attributes = [key for key in (name, f"_{name}") if key in own and name not in inner]
        if attributes and name in parameters:
            value = stored_arguments({name: own[attributes[0]]})[name]
            # A default is left out, so that a later change of it takes effect.
            if call or pack(value) != pack(parameters[name].default):
                kwargs[name] = value
    return {"guessed": kwargs, "links": links}


def _with_links(call: Arguments, skipped: Sequence[str] = ()) -> tuple[Any, Any]:
    """Copies of the arguments. One that cannot be stored is named instead, if it is a global."""
    kwargs = stored_arguments({k: v for k, v in call.values.items() if k not in skipped})
    links = {
        name: [script, link.name]
        for name, link in call.links.items()
        if name in kwargs and not is_stored(kwargs[name]) and not is_secret(name, call.values[name])
        if (script := script_path(link.file))
    }
    return {name: value for name, value in kwargs.items() if name not in links}, links


def _arguments() -> list[str]:
    """The command line, which a script's settings may be parsed from."""
    return [] if any(map(SECRET.search, sys.argv[1:])) else list(map(str, sys.argv[1:]))
