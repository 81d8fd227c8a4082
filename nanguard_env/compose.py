"""`guard` and `stats`: options in, the right stack out."""

import importlib
from typing import Any, NoReturn

import gymnasium as gym

from . import options as opt
from .adapters.refusals import refusal
from .batch.sub_envs import stats_of_sub_envs
from .core.guard import Guard, find_guard, guard_of, wrapping_guard
from .errors import warn
from .options import CHECK_OPTIONS, MAX_MAGNITUDE, RECORD_OPTIONS, Options
from .recovery import messages, total
from .spaces import action_map, boxes, require_known_fields, unchanged
from .spaces.bounds import finite_observation_space, is_huge, is_unbounded
from .stack import is_a, is_batch, is_old_gym, is_simulator, true_action_space
from .wrappers import CheckFinite, ClampAction, ClampObservation, NormalizeAction, RecordIncidents
from .wrappers.base import our_wrappers

# The library's module and base class, then our module and class.
_ADAPTERS = (
    ("gymnasium.vector", "VectorEnv", "vector", "GuardVectorEnv"),
    ("stable_baselines3.common.vec_env", "VecEnv", "sb3", "GuardVecEnv"),
    ("pettingzoo", "ParallelEnv", "pettingzoo", "GuardParallelEnv"),
    ("pettingzoo", "AECEnv", "pettingzoo", "GuardAECEnv"),
    ("ray.rllib.env.multi_agent_env", "MultiAgentEnv", "rllib", "GuardMultiAgentEnv"),
)


def guard(
    env: object,
    *,
    on_fault: opt.OnFault = "recover",
    record_dir: opt.Directory | None = "nanguard_incidents",
    action_bounds: opt.ActionBounds = "auto",
    observation_bounds: opt.ObservationBounds = "auto",
    normalize_actions: bool = True,
    max_magnitude: opt.Magnitude = MAX_MAGNITUDE,
    fill: opt.Fill = None,
    fault_reward: opt.FaultReward = "auto",
    fault_budget: float | None = 0.5,
    recover_from: opt.Exceptions = (),
    check_masks: bool = True,
    annotate_info: opt.AnnotateInfo = True,
    on_outlier: opt.OnOutlier = "warn",
    max_incidents: int = 5,
    max_disk_mb: float = 256,
    max_history_mb: float = 16,
    restart: opt.Restart = None,
    trace: bool = True,
    **unknown: NoReturn,
) -> Any:
    """Guard an env, an id, a batch or a multi-agent env. docs/options.md has the options.

    >>> env = guard("Pendulum-v1")
    >>> env.action_space
    Box(-1.0, 1.0, (1,), float32)
    """
    given = {name: value for name, value in locals().items() if name not in ("env", "unknown")}
    options = Options.from_keywords({**given, **unknown})
    name = env if isinstance(env, str) else None
    if isinstance(env, str | gym.envs.registration.EnvSpec):
        env = gym.make(env)
    env = as_gymnasium(env)
    if (existing := wrapping_guard(env)) is not None:
        _review_second_guard(env, existing, options)
        return env
    guarded = compose(env, options)
    guard_of(guarded).note_composition(options)
    if name:
        guard_of(guarded).recipe.named_as(name)
    return guarded


def stats(env: object) -> dict[str, Any]:
    """The counts of a guarded env; for a vector env of guarded sub-envs, their sum.

    >>> stats(guard("CartPole-v1"))["faults"]
    0
    """
    if find_guard(env) is None and is_batch(env) and (each := stats_of_sub_envs(env)):
        return total(each)
    return guard_of(env).stats()


def as_gymnasium(env: object) -> Any:
    """An env of the old package gym behind a shim; any other as it is."""
    if not is_old_gym(env):
        return env
    return _adapter("old_gym", "from_old_gym")(env)


def compose(env: object, options: Options) -> Any:
    """An unguarded env inside its library's adapter, or inside the wrappers that it needs."""
    if reason := refusal(env):
        raise TypeError(reason)
    options = options.for_a_batch() if is_batch(env) else options.for_one_env()
    for library, base, module, adapter in _ADAPTERS:
        # Gymnasium's wrappers accept a MultiAgentEnv, and hide what it is.
        subject = getattr(env, "unwrapped", None) if base == "MultiAgentEnv" else env
        if is_a(subject, library, base):
            return _adapter(module, adapter)(env, options)
    if is_simulator(env):
        return _adapter("simulator", "guard_simulator")(env, options)
    if not isinstance(env, gym.Env):
        what = "class or function, so call it first" if callable(env) else type(env).__name__
        raise TypeError(
            "guard takes an id, a Gymnasium Env or VectorEnv, a gym Env, an SB3 VecEnv, a "
            "PettingZoo env, an RLlib MultiAgentEnv, an Isaac Lab or mjlab env, or an rsl_rl "
            f"VecEnv. This is a {what}."
        )
    for wrapper, arguments in _wrappers_for(env, options).items():
        env = wrapper(env, **arguments)
    return env


def _adapter(module: str, name: str) -> Any:
    """Each is imported only when it is needed, since most import their library."""
    return getattr(importlib.import_module(f"{__package__}.adapters.{module}"), name)


def _wrappers_for(env: gym.Env, options: Options) -> dict[type, dict[str, Any]]:
    """The wrappers that have something to do, innermost first, with their arguments."""
    observations, actions = env.observation_space, true_action_space(env)
    require_known_fields(options, [observations], [actions])
    action_boxes = [box for _, _, box in boxes(actions, "action")]
    normalizes = options.normalize_actions and bool(action_boxes)
    wrappers: dict[type, dict[str, Any]] = {}
    clips = not normalizes and action_map(actions, False) is not unchanged
    narrows = options.action_bounds != "auto" and any(map(is_huge, action_boxes))
    if (clips or narrows or any(map(is_unbounded, action_boxes))) and not options.keeps_actions:
        wrappers[ClampAction] = options.pick("action_bounds")
    if normalizes:
        wrappers[NormalizeAction] = {}
    wrappers[CheckFinite] = options.pick(*CHECK_OPTIONS)
    if options.record_dir is not None:
        wrappers[RecordIncidents] = options.pick(*RECORD_OPTIONS)
    if finite_observation_space(observations, options) is not observations:
        wrappers[ClampObservation] = options.pick("observation_bounds", "max_magnitude")
    return wrappers


def _review_second_guard(env: object, existing: Guard, options: Options) -> None:
    """Refuse other options. A stack made by hand or from a spec may differ in other ways."""
    same_check = existing.options.pick(*CHECK_OPTIONS) == options.pick(*CHECK_OPTIONS)
    if not same_check or existing.composed_with not in (None, options):
        raise ValueError("This env is guarded already, with other options. Guard it once.")
    if existing.composed_with is None and isinstance(existing.env, gym.Env):
        wanted, present = _wrappers_for(existing.env, options), our_wrappers(env)
        if differing := [w.__name__ for w in wanted | present if wanted.get(w) != present.get(w)]:
            warn(messages.OPTIONS_NOT_APPLIED.format(wrappers=", ".join(differing)))
