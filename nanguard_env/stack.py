"""What can be told from an env's stack of wrappers, in any library."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym

_SB3 = "stable_baselines3.common.vec_env"
_SHIMS = "GymV21CompatibilityV0", "GymV26CompatibilityV0"


def layers(env: object) -> Iterator[Any]:
    """The env and all that it wraps, outermost first."""
    while True:
        yield env
        inner = (getattr(env, "__dict__", {}).get(name) for name in ("env", "aec_env", "venv"))
        beneath = next((layer for layer in inner if layer is not None), None)
        if is_shim(env):
            beneath = env.gym_env  # type: ignore[attr-defined]
        elif beneath is None or getattr(env, "unwrapped", None) is env:
            return
        env = beneath


def innermost(env: object) -> Any:
    """The env beneath all wrappers."""
    return list(layers(env))[-1]


def guard_on(layer: object) -> Any:
    """A wrapper of ours keeps its guard as `_guard`. One in place is beside the attributes."""
    attributes = getattr(layer, "__dict__", {})
    return attributes.get("_guard") or getattr(attributes, "guard", None)


def outermost(env: object, name: str) -> Any:
    """An attribute of the first layer that has it, or None."""
    return next((getattr(layer, name) for layer in layers(env) if hasattr(layer, name)), None)


def as_keywords(env: object, method: str, args: tuple[object, ...]) -> dict[str, Any]:
    """A method's unnamed arguments, by the names that the outermost layer with any gives them."""
    for layer in layers(env):
        signature = inspect.signature(getattr(layer, method))
        if all(one.kind is not one.VAR_POSITIONAL for one in signature.parameters.values()):
            return dict(signature.bind_partial(*args).arguments)
    raise TypeError(f"Give the arguments of {method}() by name, so that the guard can record them.")


def takes_keyword(function: Any, name: str) -> bool:
    """Whether it is a function with a parameter of that name."""
    return function is not None and name in inspect.signature(function).parameters


def local_sub_envs(batch: object) -> list[gym.Env]:
    """The sub-envs of a batch, if they live in this process."""
    base = innermost(batch)
    is_dummy = is_a(base, _SB3, "DummyVecEnv")
    return base.envs if is_dummy or isinstance(base, gym.vector.SyncVectorEnv) else []


def _layers_and_sub_env(env: object) -> Iterator[Any]:
    """Its layers, and then those of a batch's first sub-env."""
    return (layer for one in [env, *local_sub_envs(env)[:1]] for layer in layers(one))


def has_workers(batch: object) -> bool:
    """Whether each sub-env of a batch lives in a process of its own."""
    base = innermost(batch)
    return is_a(base, _SB3, "SubprocVecEnv") or isinstance(base, gym.vector.AsyncVectorEnv)


def has_sub_envs(batch: object) -> bool:
    """Whether each row of a batch is an env of its own, here or in a worker."""
    return has_workers(batch) or bool(local_sub_envs(batch))


def sub_env_method(batch: Any, name: str) -> Callable[[], Any] | None:
    """A function that calls a method of every sub-env, if they all have it."""
    # Ask first: a call of a missing method kills a worker process.
    if is_a(batch, _SB3, "VecEnv"):
        return functools.partial(batch.env_method, name) if batch.has_attr(name) else None
    if not isinstance(batch, gym.vector.VectorEnv):
        return outermost(batch, name)
    base: Any = batch.unwrapped
    if hasattr(base, name):  # natively batched
        return getattr(base, name)
    if hasattr(base, "call") and all(base.call("has_wrapper_attr", name)):
        return functools.partial(base.call, name)
    return None


def true_action_space(env: gym.Env) -> gym.Space:
    """The env's action space, looking through ClipAction, which advertises infinite bounds."""
    while isinstance(env, gym.Wrapper) and (
        isinstance(env, gym.wrappers.ClipAction) or env.action_space is env.env.action_space
    ):
        env = env.env
    return env.action_space


def mask_method(env: object) -> Callable[[], object] | None:
    """The outermost `action_masks` method, if there is one."""
    return next(filter(callable, (getattr(w, "action_masks", None) for w in layers(env))), None)


def has_time_limit(env: object) -> bool:
    """Whether there is a TimeLimit around the env, or around a batch's sub-envs."""
    return any(
        type(layer).__name__ == "TimeLimit" or isinstance(layer, gym.wrappers.TimeLimit)
        for layer in _layers_and_sub_env(env)
    )


def stacked_frames(env: object) -> int:
    """For how many steps frame stacks show one observation."""
    frames, in_workers = 1, has_workers(env) and sub_env_method(env, "stack_size")
    if in_workers and isinstance(size := innermost(env).get_attr("stack_size")[0], int):
        frames = size
    for layer in _layers_and_sub_env(env):
        if "FrameStack" in type(layer).__name__:
            own = vars(vars(layer).get("stacked_obs", layer)) if is_batch(layer) else vars(layer)
            sizes = (own.get(name) for name in ("stack_size", "n_stack", "num_stack", "k"))
            frames += next((size - 1 for size in sizes if isinstance(size, int)), 0)
    return frames


def reward_space(env: object) -> gym.spaces.Box | None:
    """The space of a vector reward, as in MO-Gymnasium. A wrapper may still make it one number."""
    declared = (getattr(layer, "reward_space", None) for layer in _layers_and_sub_env(env))
    return next((space for space in declared if isinstance(space, gym.spaces.Box)), None)


def is_a(env: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    return isinstance(env, getattr(sys.modules.get(module), name, ()))


def is_old_gym(env: object) -> bool:
    """Whether it is an env of the old package gym, and of no other."""
    return is_a(env, "gym", "Env") and not isinstance(env, gym.Env)


def is_shim(env: object) -> bool:
    """Whether it is shimmy's Gymnasium env around one of the old package gym."""
    module = "shimmy.openai_gym_compatibility"
    return module in sys.modules and any(is_a(env, module, name) for name in _SHIMS)


def is_batch(env: object) -> bool:
    """Whether it is a Gymnasium VectorEnv, an SB3 VecEnv or a simulator."""
    return is_a(env, _SB3, "VecEnv") or isinstance(env, gym.vector.VectorEnv) or is_simulator(env)


def is_simulator(env: Any) -> bool:
    """Whether it has the interface of an Isaac Lab or mjlab env, or of an rsl_rl VecEnv."""
    if isinstance(env, type | gym.vector.VectorEnv) or is_a(env, _SB3, "VecEnv") or is_old_gym(env):
        return False
    if is_rsl(env):
        return True
    base = innermost(env)
    if getattr(base, "is_vector_env", None) is not True or not hasattr(base, "single_action_space"):
        return False
    shapes = (
        getattr(getattr(one, "action_space", None), "shape", None) or () for one in (env, base)
    )
    return len(set(map(len, shapes))) == 1  # a wrapper may make one env of it


def is_rsl(env: object) -> bool:
    """Whether it has the interface of an rsl_rl VecEnv."""
    names = ["get_observations", "num_actions", "num_envs", "step"]
    if isinstance(env, gym.Env):
        names.append("episode_length_buf")  # or it may well be one env
    return all(hasattr(env, name) for name in names)


def is_pool(env: object) -> bool:
    """Whether it has the interface of EnvPool's batches."""
    return all(hasattr(env, name) for name in ("all_env_ids", "is_async", "recv"))


def env_types() -> tuple[type, ...]:
    """The base classes of envs that are no batch, among the libraries in use."""
    zoo: Any = sys.modules.get("pettingzoo")
    several = (zoo.AECEnv, zoo.ParallelEnv) if hasattr(zoo, "ParallelEnv") else ()
    return gym.Env, getattr(sys.modules.get("gym"), "Env", gym.Env), *several


def is_env(thing: object) -> bool:
    """Whether it is any kind of env that can be guarded."""
    return isinstance(thing, env_types()) or is_batch(thing)
