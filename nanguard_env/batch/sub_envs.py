"""The envs that a batch is made of, in this process or in workers."""

import contextlib
from typing import Any

from ..core.guard import Guard, find_guard
from ..errors import NanGuardError, warn
from ..faults import MujocoAlarm
from ..libraries import gymnasium, sb3
from ..options import CHECK_OPTIONS, Options
from ..recovery import Stats, messages
from ..stack import (
    has_sub_envs,
    has_workers,
    innermost,
    layers,
    local_sub_envs,
    outermost,
    sub_env_method,
)


class SubEnvs:
    """What a batch's guard reads from them: the counts of their own guards, and MuJoCo's alarms."""

    def __init__(self, batch: object, options: Options) -> None:
        self._batch, self._local = batch, local_sub_envs(batch)
        if has_sub_envs(batch) and (take_over := sub_env_method(batch, "_nanguard_leave")):
            take_over()  # from `nanguard run`, whose guards would act first
        self._stats = stats_of_sub_envs(batch) if has_sub_envs(batch) else []
        self.alarms: dict[int, MujocoAlarm] = {}
        own, defaults = options.pick(*CHECK_OPTIONS), Options().pick()
        if self._stats and (names := [name for name in own if own[name] != defaults[name]]):
            warn(messages.SUB_ENVS_GUARDED.format(options=", ".join(names)))
        wrappers = (type(layer).__name__ for one in self._local[:1] for layer in layers(one))
        if "RecordEpisodeStatistics" in wrappers and not self._stats:
            warn(messages.BELONGS_ABOVE.format(wrapper="RecordEpisodeStatistics"))

    def stats(self, is_idle: bool) -> list[Stats]:
        """Workers that are busy, dead or closed cannot be asked, so their last counts stand."""
        if self._stats and (is_idle or self._local):
            with contextlib.suppress(Exception):
                self._stats = stats_of_sub_envs(self._batch)
        return self._stats

    def find_alarms(self, rows: list[int]) -> None:
        """Call this after they were reset, which may load a new model."""
        for row in rows if self._local else ():
            if alarm := MujocoAlarm.find(self._local[row].unwrapped):
                self.alarms[row] = alarm

    def read_alarms(self) -> dict[int, str]:
        """By row, those that have sounded since the last reading."""
        return {row: text for row, alarm in self.alarms.items() if (text := alarm.read())}


def stats_of_sub_envs(batch: object) -> list[Stats]:
    """The counts of each guarded sub-env of a batch."""
    if sub_envs := local_sub_envs(batch):
        return [ask() for env in sub_envs if (ask := outermost(env, "_nanguard_stats"))]
    if has_workers(batch) and (state := unreachable(innermost(batch))):
        raise NanGuardError(messages.WORKERS_UNREACHABLE.format(state=state))
    return list(ask()) if (ask := sub_env_method(batch, "_nanguard_stats")) else []


def local_guards(env: object) -> list[Guard]:
    """The guards of an env or batch, and of its sub-envs, that live in this process."""
    return [guard for guard in map(find_guard, [env, *local_sub_envs(env)]) if guard]


def unreachable(batch: Any) -> str | None:
    """Why the workers cannot be asked. To ask during a step would mix up their answers."""
    if batch.closed:
        return "are closed"
    if not all(process.is_alive() for process in batch.processes):
        return "have died"
    if gymnasium.is_waiting(batch) or sb3.is_waiting(batch):
        return "are in the middle of a step"
    return None
