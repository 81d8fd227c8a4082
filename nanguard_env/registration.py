"""`register`: a Gymnasium id for the guarded form of another."""

import dataclasses
import importlib
import warnings
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, WrapperSpec, load_env_creator

from .compose import guard
from .core.guard import guard_of
from .options import Options


def register(env_id: str, *, id: str | None = None, **options: Any) -> str:
    """Register a guarded form of `env_id`, and return its id. The options are those of `guard`.

    >>> register("Pendulum-v1")
    'nanguard/Pendulum-v1'
    """
    if not isinstance(env_id, str):
        raise TypeError("register takes an id: give the env one with gymnasium.register first.")
    checked = Options.from_keywords(options).for_one_env()
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    base = gym.spec(name)
    guarded_id = id or f"nanguard/{base.id.replace('/', '-')}"
    arguments = {"base_id": base.id, "module": module, "options": checked.pick()}
    own = WrapperSpec("guard", f"{__name__}:{guard_registered.__name__}", arguments)
    if guarded_id in gym.registry:
        if gym.registry[guarded_id].additional_wrappers[-1:] != (own,):
            raise ValueError(
                f"{guarded_id} is registered already, for another env or with other options. "
                "Choose another name with id=."
            )
        return guarded_id
    spec = dataclasses.replace(
        base,
        id=guarded_id,
        additional_wrappers=(*(base.additional_wrappers or _built_in_wrappers(base)), own),
        vector_entry_point=None,  # `make_vec` would pick it, and it takes no wrappers
    )
    by_field = checked.pick("action_bounds", "observation_bounds", "max_magnitude", "fill")
    if any(isinstance(value, dict | list) for value in by_field.values()):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            gym.make(spec).close()  # only the env can tell whether such options fit it
    gym.register(**{f.name: getattr(spec, f.name) for f in dataclasses.fields(spec) if f.init})
    return guarded_id


def guard_registered(env: gym.Env, base_id: str, module: str, options: dict[str, Any]) -> gym.Env:
    """The wrapper of a registered spec. Specs that users saved name it, so it must stay."""
    guarded = guard(env, **options)
    recipe = guard_of(guarded).recipe
    recipe.id = base_id  # replay finds this one registered, and not ours
    recipe.named_as(f"{module}:{base_id}")
    return guarded


def _built_in_wrappers(base: EnvSpec) -> tuple[WrapperSpec, ...]:
    """The wrappers that the entry point applies itself. `make` expects a spec to list them."""
    creator: Any = base.entry_point
    creator = load_env_creator(creator) if isinstance(creator, str) else creator
    if isinstance(creator, type) and not issubclass(creator, gym.Wrapper):
        return ()
    with gym.make(base, max_episode_steps=-1, disable_env_checker=True) as env:
        return env.spec.additional_wrappers if env.spec else ()
