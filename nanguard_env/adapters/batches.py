"""What the adapters for batches share: the real action space, and what a batch cannot do."""

import gymnasium as gym
import numpy as np

from ..core.guard import Limits
from ..core.sub_envs import stats_of_sub_envs
from ..stack import has_workers, layers, local_sub_envs, sub_env_method, true_action_space
from ..values import quietly


def batch_limits(batch: object, guard_each: str) -> Limits:
    """`guard_each` is how to guard each sub-env in the batch's library, which lifts them all."""
    has_mujoco = has_workers(batch) and sub_env_method(batch, "do_simulation")
    limits = Limits(
        restart="This cannot be bridged, and a guard around a whole batch cannot restart one "
        f"sub-env. Guard each sub-env instead: {guard_each}.",
        replay="a guard around a whole batch recorded it, and such a guard sees neither the seeds "
        "nor the generators of the sub-envs. For an incident that replays, guard each sub-env: "
        f"{guard_each}",
        alarm="When MuJoCo diverges it resets itself and returns finite values, and a guard around "
        f"a whole batch cannot see that in a worker process. Guard each sub-env: {guard_each}.",
    )
    return limits if has_mujoco and not stats_of_sub_envs(batch) else limits._replace(alarm=None)


@quietly
def true_single_action_space(batch: object, advertised: gym.Space) -> gym.Space:
    """The real bounds beneath a ClipAction, around the batch or around sub-envs in this process."""
    for layer in layers(batch):
        if type(layer).__name__ == "ClipAction" and layer.single_action_space == advertised:
            advertised = layer.env.single_action_space
    own = (env for env in local_sub_envs(batch)[:1] if env.action_space == advertised)
    return next(map(true_action_space, own), advertised)


def nan_rows(flags: object) -> list[int]:
    """The rows whose `terminated` or `truncated` is NaN."""
    flags = np.asarray(flags)
    return [] if flags.dtype.kind == "b" else np.flatnonzero(flags != flags).tolist()
