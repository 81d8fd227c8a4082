"""What we use of Ray that it does not promise."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import ray
from ray.experimental import internal_kv

_LOCAL_STORE: dict[bytes, bytes] = {}  # for a run that never starts Ray


def put(key: bytes, value: bytes) -> None:
    """Write to the cluster's key-value store."""
    if ray.is_initialized():
        internal_kv._internal_kv_put(key, value)
    else:
        _LOCAL_STORE[key] = value


def get(key: bytes) -> bytes | None:
    """Read from the store."""
    return internal_kv._internal_kv_get(key) if ray.is_initialized() else _LOCAL_STORE.get(key)


def delete(key: bytes) -> None:
    """Delete from the store."""
    if ray.is_initialized():
        internal_kv._internal_kv_del(key)
    else:
        del _LOCAL_STORE[key]


def keys(prefix: bytes) -> list[bytes]:
    """The store's keys that begin so, in order."""
    found = internal_kv._internal_kv_list(prefix) if ray.is_initialized() else _LOCAL_STORE
    return [key for key in sorted(found) if key.startswith(prefix)]  # threads add to it


def env_maker(env: Any) -> Callable[[dict[str, Any]], Any]:
    """Makes a config's env as RLlib would. It is pickled by value, and names nothing of ours."""
    # An id that only the driver has registered is unknown to the runners, but its spec travels.
    spec = gym.registry.get(env) if isinstance(env, str) else None

    def make(context: dict[str, Any]) -> Any:
        from ray.rllib.utils.from_config import from_config
        from ray.tune.registry import ENV_CREATOR, _global_registry

        if callable(env):
            return env(context)
        if _global_registry.contains(ENV_CREATOR, env):
            return _global_registry.get(ENV_CREATOR, env)(context)
        if spec is None and "." in env and ":" not in env:
            return from_config(env, context)
        return (gym.make_vec if "num_envs" in context else gym.make)(spec or env, **context)

    return make


def copy_agent_ids(env: Any, wrapper: Any) -> None:
    """They are all that a MultiAgentEnv of groups declares of its agents."""
    wrapper._agent_ids = set(getattr(env, "_agent_ids", ()))


def own_model_config(config: Any) -> Any:
    """As the user gave it. The public one has the defaults merged in."""
    return config._model_config


def own_module_spec(config: Any) -> Any:
    """As the user gave it, or None. The public one is a merged copy."""
    return config._rl_module_spec


def set_learner_class(config: Any, learner_class: type) -> None:
    """The public method that sets it differs between Ray's releases."""
    config._learner_class = learner_class


def steps_on_nan_if_told_to_skip() -> bool:
    """Whether `torch_skip_nan_gradients=True` does the opposite of its name."""
    from ray.rllib.core.learner.torch.torch_learner import TorchLearner

    source = inspect.getsource(TorchLearner.apply_gradients)
    return bool(re.search(r"elif\s+self\.config\.torch_skip_nan_gradients\s+or", source))


def exit_at_once_on_failure(runner: Any) -> None:
    """A failed env runner otherwise sleeps for a minute, while the driver waits for it."""
    config = runner.config.copy(copy_frozen=False)
    runner.config = config.fault_tolerance(delay_between_env_runner_restarts_s=0)


def on_failure_to_sample(runner: Any, hear: Callable[[Exception], None]) -> None:
    """An actor's public methods are called past its own attributes, so this takes the inner one."""
    name = "_sample" if hasattr(runner, "_sample") else "sample"
    method = getattr(runner, name)

    @functools.wraps(method)
    def telling(*arguments: object, **keywords: object) -> Any:
        try:
            return method(*arguments, **keywords)
        except Exception as error:
            hear(error)
            raise

    setattr(runner, name, telling)


def learner_parameters(learner: Any) -> dict[Any, Any]:
    """By the keys of its gradients. Some, such as SAC's alpha, are in no module."""
    return learner._params


def gradient_scalers(learner: Any) -> list[Any]:
    """One for each module, or none."""
    return list((learner._grad_scalers or {}).values())


def policy_optimizers(policy: Any) -> list[Any]:
    """Empty for a policy that does not learn."""
    return getattr(policy, "_optimizers", None) or []


def keep_sampler_out_of_loss(policy: Any) -> None:
    """Cure a race between the sampler and the learner thread of old-stack IMPALA and APPO.

    With no remote runner they share a model, whose value function reads its latest input. The
    policy has a re-entrant lock for that, but `_value` does not take it, nor does a GPU's update.
    """

    def take_lock_in(name: str) -> None:
        method = getattr(policy, name)

        @functools.wraps(method)
        def locked(*arguments: object, **keywords: object) -> Any:
            with policy._lock:
                return method(*arguments, **keywords)

        setattr(policy, name, locked)

    if hasattr(policy, "_value"):
        take_lock_in("_value")
    # Several GPUs compute the loss in threads, which would deadlock if it took the lock too.
    if len(policy.devices) == 1 or policy.config["_fake_gpus"]:
        take_lock_in("learn_on_loaded_batch")
