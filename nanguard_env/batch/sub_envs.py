"""Reaching the guards of a batch's sub-envs, in this process or in workers."""

from typing import Any

from ..core.guard import Guard, find_guard
from ..errors import NanGuardError
from ..recovery import Stats, messages
from ..stack import has_workers, innermost, local_sub_envs, sub_env_method


def stats_of_sub_envs(batch: object) -> list[Stats]:
    """The counts of each guarded sub-env of a batch."""
    if sub_envs := local_sub_envs(batch):
        return [guard.stats() for guard in map(find_guard, sub_envs) if guard]
    if has_workers(batch) and (state := _unreachable(innermost(batch))):
        raise NanGuardError(messages.WORKERS_UNREACHABLE.format(state=state))
    return list(ask()) if (ask := sub_env_method(batch, "_nanguard_stats")) else []


def local_guards(env: object) -> list[Guard]:
    """The guards of an env or batch, and of its sub-envs, that live in this process."""
    return [guard for guard in map(find_guard, [env, *local_sub_envs(env)]) if guard]


def _unreachable(batch: Any) -> str | None:
    """Why the workers cannot be asked. To ask during a step would mix up their answers."""
    if batch.closed:
        return "are closed"
    if not all(process.is_alive() for process in batch.processes):
        return "have died"
    state = getattr(vars(batch).get("_state"), "value", "default")
    return (
        "are in the middle of a step" if vars(batch).get("waiting") or state != "default" else None
    )
