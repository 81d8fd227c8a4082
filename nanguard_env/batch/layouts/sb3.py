"""The layout of an SB3 VecEnv, which keeps a row's last observation in its info."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...faults import ABSENT, KEY, info_mask
from ...libraries.sb3 import MonitorsBeneath
from ..guard import BatchGuard
from ..parts import Mode
from ..result import BatchResult, Changes, nan_rows

_FINAL, _TIMED_OUT = "terminal_observation", "TimeLimit.truncated"


class SB3Layout:
    """A `Layout`. The infos of resets stay on the VecEnv, as its `reset_infos`."""

    mode: Mode = "SameStep"

    def __init__(self, venv: Any, monitors: MonitorsBeneath | None) -> None:
        self._venv, self._monitors = venv, monitors

    def reset(self, returned: Any, rows: list[int], guard: BatchGuard) -> Any:
        observations, infos = returned
        result = BatchResult(observations, rows, _masks_in(infos, guard))
        guard.check_reset(result)
        if result.changes is not None:
            self._note_resets(result.changes)
        return result.observations, self._venv.reset_infos

    def step(self, returned: Any, guard: BatchGuard) -> Any:
        observations, rewards, dones, infos = returned
        ended, current = np.asarray(dones).nonzero()[0].tolist(), infos
        result = BatchResult(observations, ended, ABSENT, rewards, dones, dones)
        if ended:
            result.terminated, result.truncated = np.array(dones), np.array(dones)
            reset_infos, current = self._venv.reset_infos, list(infos)
            for row in ended:
                result.finals[row] = infos[row].get(_FINAL, ABSENT)
                timed_out = bool(infos[row].get(_TIMED_OUT))
                result.terminated[row], result.truncated[row] = not timed_out, timed_out
                current[row] = reset_infos[row]
            if unsure := nan_rows(dones):
                result.unsure, result.terminated[unsure] = unsure, np.nan
                dones = np.asarray(dones) != 0
        result.info_masks = _masks_in(current, guard)
        guard.check_step(result)
        if ended or result.changes:
            infos = self._with_changes(infos, result, rewards)
            if result.changes and result.changes.cut:
                dones = np.array(dones)
                dones[result.changes.cut] = True
        return result.observations, result.rewards, dones, infos

    def _with_changes(self, infos: Any, result: BatchResult, raw_rewards: Any) -> Any:
        extra: dict[int, dict[str, Any]] = defaultdict(dict)
        for row, final in result.finals.items():
            if final is not infos[row].get(_FINAL, ABSENT):
                extra[row][_FINAL] = final
        if (changes := result.changes) is not None:
            self._note_resets(changes)
            for row, note in changes.notes.items():
                extra[row]["nanguard"] = note
            for row in (*result.unsure, *changes.cut):
                extra[row][_TIMED_OUT] = True
            repaired = np.flatnonzero(np.not_equal(raw_rewards, result.rewards)).tolist()
            for row in sorted({*repaired, *changes.cut}):
                paid = float(result.rewards[row]) if row in repaired else None
                is_cut = row in changes.cut
                if episode := self._monitors and self._monitors.mend(row, infos[row], paid, is_cut):
                    extra[row]["episode"] = episode
        if not extra:
            return infos
        return [one | extra[row] if row in extra else one for row, one in enumerate(infos)]

    def _note_resets(self, changes: Changes) -> None:
        if changes.infos:
            own = self._venv.reset_infos
            self._venv.reset_infos = [changes.infos.get(row, one) for row, one in enumerate(own)]


def _masks_in(infos: Sequence[dict[str, Any]], guard: BatchGuard) -> object:
    has_masks = guard.check.masks.enabled and any(info and KEY in info for info in infos)
    return list(map(info_mask, infos)) if has_masks else ABSENT
