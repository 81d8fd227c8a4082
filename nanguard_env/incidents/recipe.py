"""How to build an env again: plain data, taken when the guard is made."""

import inspect
import os
import sys
from typing import Any

import gymnasium as gym
import numpy as np

from ..stack import innermost, layers
from ..values import Unstored, is_whole, pack, unpack

_MAX_ARGUMENT_BYTES = 1_000_000
# These change no value, and some would write files or open windows in a replay.
_ONLOOKERS = {"HumanRendering", "Monitor", "OrderEnforcing", "PassiveEnvChecker"}
_ONLOOKERS |= {"RecordEpisodeStatistics", "RecordVideo", "RenderCollection"}


def significant_wrappers(env: object) -> list[Any]:
    """The wrappers that can change what the env does, innermost first."""
    return [w for w in reversed(list(layers(env))[:-1]) if type(w).__name__ not in _ONLOOKERS]


class Recipe:
    """The id or class of an env, its arguments, and its wrappers with theirs."""

    def __init__(self, env: object, action_layers: list[str] | None = None) -> None:
        self.layers = action_layers  # our own, between the env and its CheckFinite, if it has one
        base = innermost(env)
        spec = getattr(base, "spec", None)
        spec = spec if isinstance(spec, gym.envs.registration.EnvSpec) else None
        self.name: str = spec.id if spec else type(base).__name__
        self.wrappers = [
            {"entry_point": entry_point_of(type(wrapper)), "kwargs": _saved_arguments(wrapper)}
            for wrapper in significant_wrappers(env)
        ]
        self.modules: list[str] = []  # to import first, because they register the id
        self.kwargs: dict[str, Any] | None
        self.id = spec.id if spec else None
        self.args = [_copy_if_small(value) for value in getattr(base, "_ezpickle_args", ())]
        if spec and spec.entry_point is not None:
            self.entry_point = entry_point_of(spec.entry_point)
            self.args, self.kwargs = [], _storable(spec.kwargs)
        else:
            self.entry_point, self.kwargs = entry_point_of(type(base)), _saved_arguments(base)
        self._script = _script_name(type(base))
        self._named_as: str | None = None

    def named_as(self, name: str) -> None:
        """Supply the name by which the user asked for the env, which a spec does not keep whole."""
        module, _, rest = name.rpartition(":")
        if module and str(self.id).startswith(rest) and not module.endswith(".py"):
            self.modules.append(module)
        elif module:
            self._named_as = name

    def built_with(self, *args: object) -> None:
        """Supply the arguments of an env that did not keep them."""
        self.args, self.kwargs = [_copy_if_small(value) for value in args], {}

    @property
    def env_flag(self) -> str:
        """The `--env` argument to suggest."""
        return f"--env {self._named_as or f'{self._script}:make_env'}"

    @property
    def needs_env_flag(self) -> bool:
        """Whether replay needs the user's help to build the env."""
        parts: list[Any] = [vars(self), *self.wrappers]
        return self._named_as is not None or any(
            part["kwargs"] is None
            or not is_whole(pack(part["kwargs"])[0])
            or not is_importable(str(part["entry_point"]))
            for part in parts
        )

    def as_dict(self) -> dict[str, Any]:
        names = ("id", "entry_point", "modules", "args", "kwargs", "wrappers", "env_flag")
        return {name: getattr(self, name) for name in (*names, "needs_env_flag", "layers")}


def is_importable(entry_point: str) -> bool:
    """Whether it can be imported without running a script."""
    module, _, name = entry_point.partition(":")
    return "<" not in name and not {"__main__", "__mp_main__"} & set(module.split("."))


def entry_point_of(creator: object) -> str:
    """The `module:name` of a class or function."""
    if isinstance(creator, str):
        return creator
    module = getattr(creator, "__module__", None) or "__main__"
    return f"{module}:{getattr(creator, '__qualname__', '<callable>')}"


def _saved_arguments(layer: object) -> dict[str, Any] | None:
    """The arguments that the layer was built with, or None if nobody kept them."""
    if isinstance(layer, gym.wrappers.TimeLimit):
        return {"max_episode_steps": vars(layer)["_max_episode_steps"]}
    for name in ("_saved_kwargs", "_ezpickle_kwargs"):
        if name in vars(layer):
            return _storable({k: v for k, v in vars(layer)[name].items() if k != "env"})
    init = type(layer).__init__
    parameters = [] if init is object.__init__ else list(inspect.signature(init).parameters)[1:]
    return None if set(parameters) - {"env", "aec_env", "parallel_env", "render_mode"} else {}


def _storable(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: _copy_if_small(value) for name, value in arguments.items()}


def _copy_if_small(value: object) -> Any:
    is_large = isinstance(value, np.ndarray) and value.nbytes > _MAX_ARGUMENT_BYTES
    packed = None if is_large else pack(value, exact=True)
    if packed is None or len(packed[1]) > _MAX_ARGUMENT_BYTES:
        return Unstored(f"{type(value).__name__} of over {_MAX_ARGUMENT_BYTES:,} bytes")
    return unpack(packed)


def _script_name(env_class: type) -> str:
    path = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    in_script = not is_importable(f"{env_class.__module__}:")
    is_here = path.endswith(".py") and os.path.isfile(os.path.basename(path))  # not a launcher
    return os.path.basename(path) if path and (in_script or is_here) else "train.py"
