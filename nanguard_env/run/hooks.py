"""All that `nanguard run` changes in other libraries. The rest loads on first use."""

import functools
import json
from collections.abc import Callable
from typing import Any

from .. import ledger
from .imports import after_import, our_module
from .stand_ins import Family, families, stand_in_for, watch_subclasses

settings: dict[str, Any] = {}  # the "options" of each env's guard, and those of the "learner"
_ENV = Family(("reset", "step", "compute_reward"))
_PARALLEL_ENV = Family(("reset", "step", "state"))
_AEC_ENV = Family(("reset", "step", "state", "observe"))
_VECTOR_ENV = Family(("reset", "step"), is_batch=True)
_VEC_ENV = Family(("reset", "step", "step_async", "step_wait"), is_batch=True)
_SIMULATOR = Family(("reset", "step", "get_observations"), is_batch=True)


def start(text: str) -> None:
    """Guard this process, as a part of the run that has these settings."""
    if ledger.folder is not None:
        return
    settings.update(json.loads(text))
    ledger.folder, ledger.began = settings["folder"], settings["began"]
    after_import({name: functools.partial(_apply, hook) for name, hook in _HOOKS.items()})


def _gymnasium(gym: Any) -> None:
    _watch(gym.Env, _ENV, but=[gym.Wrapper])
    vector = gym.vector
    others = [vector.VectorWrapper, vector.SyncVectorEnv, vector.AsyncVectorEnv]
    _watch(vector.VectorEnv, _VECTOR_ENV, but=others)
    # A batch finds these by name on its sub-envs, which may be in other processes.
    gym.Env._nanguard_stats = property(lambda env: our_module("keeper").stats_method(env))  # noqa: SLF001
    gym.Env._nanguard_leave = property(lambda env: our_module("keeper").leave_method(env))  # noqa: SLF001


def _old_gym(gym: Any) -> None:
    _watch(gym.Env, _ENV, but=[gym.Wrapper])


def _pettingzoo(zoo: Any) -> None:
    _watch(zoo.ParallelEnv, _PARALLEL_ENV, but=[zoo.utils.wrappers.BaseParallelWrapper])
    _watch(zoo.AECEnv, _AEC_ENV, but=[zoo.utils.wrappers.BaseWrapper])


def _sb3(sb3: Any) -> None:
    batches = sb3.common.vec_env
    others = [batches.VecEnvWrapper, batches.DummyVecEnv, batches.SubprocVecEnv]
    _watch(batches.VecEnv, _VEC_ENV, but=others)
    _wrap(sb3.common.base_class.BaseAlgorithm, "_init_callback", _later("sb3", "add_callback"))


def _torch(optim: Any) -> None:
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    def before_step(optimizer: object, *_: object) -> None:
        if ours := our_module("optimizers"):
            ours.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)


def _torch_amp(amp: Any) -> None:
    _wrap(amp.GradScaler, "step", _later("optimizers", "step_with_scaler"))


def _rsl_rl_env(module: Any) -> None:
    _watch(module.VecEnv, _SIMULATOR, but=[])


def _rsl_rl_runners(module: Any) -> None:
    """Its envs need no base class, so some are first seen here."""

    def build(original: Any, runner: object, env: object, *args: Any, **keywords: Any) -> None:
        stand_in_for(type(env), _SIMULATOR)
        original(runner, env, *args, **keywords)

    _wrap(module.OnPolicyRunner, "__init__", build)


def _mjlab(module: Any) -> None:
    watch_subclasses(module.ManagerBasedRlEnv, _SIMULATOR)


def _cloudpickle(module: Any) -> None:
    """Loading a script's class sets each of its methods anew, also on one that is in use."""

    def set_state(original: Any, kind: type, state: object) -> Any:
        loaded = original(kind, state)
        for one in [one for one in families if kind in one.__mro__]:
            stand_in_for(one, families[one])
        return loaded

    if hasattr(module, "_class_setstate"):  # before version 3 it is in another module
        _wrap(module, "_class_setstate", set_state)


def _rllib(kind: str, **methods: str) -> Callable[[Any], None]:
    """RLlib's modules import one another, so each class is patched when its own is whole."""

    def hook(module: Any) -> None:
        for method, name in methods.items():
            _wrap(getattr(module, kind), method, _later("rllib", name))

    return hook


_HOOKS = {
    "gymnasium": _gymnasium,
    "gym": _old_gym,
    "pettingzoo": _pettingzoo,
    "stable_baselines3": _sb3,
    "torch.optim": _torch,
    "torch.amp": _torch_amp,
    "rsl_rl.env": _rsl_rl_env,
    "rsl_rl.runners": _rsl_rl_runners,
    "mjlab.envs": _mjlab,
    "cloudpickle.cloudpickle": _cloudpickle,
    "ray.cloudpickle.cloudpickle": _cloudpickle,
    "ray.rllib.algorithms.algorithm": _rllib("Algorithm", setup="set_up", log_result="log_result"),
    "ray.rllib.env.single_agent_env_runner": _rllib("SingleAgentEnvRunner", make_env="make_env"),
    "ray.rllib.env.multi_agent_env_runner": _rllib("MultiAgentEnvRunner", make_env="make_env"),
    "ray.rllib.evaluation.rollout_worker": _rllib("RolloutWorker", __init__="build_old_worker"),
    "ray.rllib.core.learner.torch.torch_learner": _rllib(
        "TorchLearner", build="build_learner", register_optimizer="register_optimizer"
    ),
}


def _apply(hook: Callable[[Any], None], module: Any) -> None:
    try:
        hook(module)
    except Exception as error:  # another version, or the user's own module of that name
        reason = f"It is not as the guard expects: {type(error).__name__}: {error}."
        ledger.enter(unguarded={f"the module {module.__name__}": reason})


def _watch(base: type, family: Family, but: list[type]) -> None:
    """For an abstract class. Those to pass over only hold other envs."""
    watch_subclasses(base, family._replace(bases=base.__mro__), tuple(but))


def _later(module: str, name: str) -> Callable[..., Any]:
    """For `_wrap`: a function of this folder, or else the original method alone."""

    def around(original: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        if ours := our_module(module):
            return getattr(ours, name)(original, *args, **keywords)
        return original(*args, **keywords)

    return around


def _wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """`around` takes the original method, and then the arguments of the call."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **keywords: Any) -> Any:
        return around(original, *args, **keywords)

    setattr(owner, name, method)
