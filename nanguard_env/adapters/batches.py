"""What the adapters for batches share: the real action space, and what a batch cannot do."""

import dataclasses

import gymnasium as gym

from ..batch.sub_envs import stats_of_sub_envs
from ..core.guard import Limits
from ..options import Options
from ..recovery import messages
from ..stack import (
    has_sub_envs,
    has_workers,
    layers,
    local_sub_envs,
    sub_env_method,
    true_action_space,
)
from ..values import quietly


def batch_limits(batch: object, guard_each: str = "") -> Limits:
    """`guard_each` is how to guard each sub-env in the batch's library, which lifts them all.

    The guard itself lifts the limit on restarts, if it has a way.
    """
    limits = Limits(
        restart=messages.NO_RESTART.format(batch=" over ".join(_names(batch))),
        replay="a guard around a whole batch recorded it, and such a guard sees neither the seeds "
        "nor the generators of the sub-envs",
    )
    if has_sub_envs(batch):
        limits = Limits(
            f"{limits.restart} Or guard each sub-env: {guard_each}.",
            f"{limits.replay}. For an incident that replays, guard each sub-env: {guard_each}",
        )
    if (
        has_workers(batch)
        and sub_env_method(batch, "do_simulation")
        and not stats_of_sub_envs(batch)
    ):
        limits = limits._replace(
            alarm="When MuJoCo diverges it resets itself and returns finite values, and a guard "
            "around a whole batch cannot see that in a worker process. Guard each sub-env: "
            f"{guard_each}."
        )
    return limits


def with_own_scale(options: Options) -> Options:
    """For a simulator. Its policies leave [-1, 1] on purpose, and its bounds are not meant."""
    is_chosen = options.action_bounds != "auto"
    return options if is_chosen else dataclasses.replace(options, normalize_actions=False)


@quietly
def true_single_action_space(batch: object, advertised: gym.Space) -> gym.Space:
    """The real bounds beneath a ClipAction, around the batch or around sub-envs in this process."""
    for layer in layers(batch):
        if type(layer).__name__ == "ClipAction" and layer.single_action_space == advertised:
            advertised = layer.env.single_action_space
    own = (env for env in local_sub_envs(batch)[:1] if env.action_space == advertised)
    return next(map(true_action_space, own), advertised)


def _names(batch: object) -> list[str]:
    return [type(layer).__name__ for layer in layers(batch)]
