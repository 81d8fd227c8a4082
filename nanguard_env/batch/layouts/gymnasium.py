"""The layout of a Gymnasium VectorEnv, in each of its modes of autoreset."""

from typing import Any

import numpy as np
from gymnasium import Space

from ...faults import ABSENT
from ...spaces import Keys, get
from ...values.tensors import arrays_in, mapped, zero_if_bad
from ..guard import BatchGuard
from ..infos import InfoEditor, Infos, masks_in
from ..result import BatchResult, Changes, Mode, ended_rows, nan_rows
from ..rows import batch_of, row_count, row_of, with_rows
from .finals import FINAL_KEYS, is_by_row, map_finals, read_finals, write_finals

_NO_FINAL_INFO = *FINAL_KEYS, "nanguard"


class GymnasiumLayout:
    """A `Layout`. Where the batch declares no mode, what it returns shows one."""

    _tells_final_info = True

    def __init__(self, declared: Mode | None, final_key: str = FINAL_KEYS[0]) -> None:
        self.mode: Mode = declared or "NextStep"
        self.final_key = final_key  # until the batch shows which it uses
        self._declared, self._has_tensors = declared, False
        self._ended: list[int] = []  # in the last step, where the next one resets them

    def note_tensors(self) -> None:
        """Every simulator of tensors resets in the same step, and stacks its last observations."""
        self.mode, self._has_tensors = self._declared or "SameStep", True

    def finals_in(self, infos: Infos) -> Any:
        """The last observations, as the batch gives them."""
        for key in FINAL_KEYS:
            if key in infos:
                self.mode, self.final_key = self._declared or "SameStep", key
                return infos[key]
        return None

    def fresh_after(self, ended: list[int]) -> list[int]:
        """The rows that begin an episode in the step that has ended these."""
        if self.mode == "NextStep":
            fresh, self._ended = self._ended, ended
            return fresh
        return ended if self.mode == "SameStep" else []

    def reset(self, returned: Any, rows: list[int], guard: BatchGuard) -> Any:
        (observations, infos), space = returned, guard.check.observed
        if len(rows) < guard.size and row_count(observations) == len(rows):  # as a pool returns
            own = {row: row_of(space, observations, at) for at, row in enumerate(rows)}
            whole = with_rows(space, batch_of(space, guard.last_good), own)
            checked, _ = self.reset((whole, {}), rows, guard)
            return mapped(lambda array: array[rows], checked), infos
        result = BatchResult(observations, rows, masks_in(infos))
        self._ended = sorted({*self._ended} - {*rows})
        guard.check_reset(result)
        if result.changes is not None:
            infos = _with_changes(infos, result.changes, guard)
        return result.observations, infos

    def step(self, returned: Any, guard: BatchGuard) -> Any:
        observations, rewards, terminated, truncated, infos = returned
        result = BatchResult(observations, [], masks_in(infos), rewards, terminated, truncated)
        if ended := ended_rows(terminated, truncated):
            result.unsure = nan_rows(terminated) + nan_rows(truncated)
        given = self.finals_in(infos)
        result.fresh = self.fresh_after(ended)
        if self.mode == "SameStep":
            result.finals = read_finals(guard.check.observed, given, ended, observations)
        unchecked = dict(result.finals) if result.finals else None
        guard.check_step(result)
        if result.changes is not None:
            infos = _with_changes(infos, result.changes, guard)
            if self.mode == "NextStep":
                self._ended = ended_rows(result.terminated, result.truncated)
        finals = result.finals
        if finals and any(one is not (unchecked or {}).get(row) for row, one in finals.items()):
            infos = self._with_finals(infos, given, result, guard)
        if result.changes and result.changes.cut and finals and self._tells_final_info:
            infos = _with_final_info(infos, result.changes.cut, guard.size)
        if given is not None and not is_by_row(given):
            infos = self._scrubbed(infos, observations, result, guard.check.observed)
        return result.observations, result.rewards, result.terminated, result.truncated, infos

    def _with_finals(
        self, infos: Infos, given: Any, result: BatchResult, guard: BatchGuard
    ) -> Infos:
        if any(final is ABSENT for final in result.finals.values()):
            return infos  # the batch gives none for its own endings
        key, present = self.final_key, np.zeros(guard.size, bool)
        present[list(result.finals)] = True
        marks = {f"_{key}": present} if given is None or f"_{key}" in infos else {}
        if given is None:
            given = result.observations if self._has_tensors else np.full(guard.size, None, object)
        finals = write_finals(guard.check.observed, given, result.finals, guard.size)
        return {**infos, key: finals, **marks}

    def _scrubbed(self, infos: Infos, raw: object, result: BatchResult, space: Space) -> Infos:
        """Stacked finals also have rows that go on, and may be left from an earlier step."""

        def as_handed_on(path: Keys, final: np.ndarray) -> np.ndarray:
            own, repaired = get(raw, path), get(result.observations, path)
            if repaired is own or final.shape != np.shape(own):
                return final
            is_same = (final == own) | (final != final)
            is_same[list(result.finals)] = False
            return np.where(is_same, repaired, final)

        given = infos[self.final_key]
        if result.observations is not raw:
            given = map_finals(space, given, as_handed_on)
        if not all(np.isfinite(one).all() for one in arrays_in(given).values()):
            given = mapped(zero_if_bad, given)
        return infos if given is infos[self.final_key] else {**infos, self.final_key: given}


def _with_final_info(infos: Infos, cut: list[int], size: int) -> Infos:
    """Scripts look for that key before they read a final observation."""
    ended = np.isin(np.arange(size), cut) | infos.get("_final_info", False)
    own = {key: one for key, one in infos.items() if key.lstrip("_") not in _NO_FINAL_INFO}
    return {"final_info": own, **infos, "_final_info": ended}


def _with_changes(infos: Infos, changes: Changes, guard: BatchGuard) -> Infos:
    if not (changes.notes or changes.infos or changes.masks):
        return infos
    editor = InfoEditor(infos, guard.size)
    # Only Gymnasium's own batches have that way, and an info of its own for each sub-env.
    for row, info in changes.infos.items() if guard.endings.restarts.at_next_step else ():
        last = editor.take(row)
        kept = {key: last[key] for key in ("final_obs", "final_info") if key in last}
        editor.add(row, info | ({"final_info": last} if row in changes.cut else kept))
    for row, mask in changes.masks.items():
        editor.set_mask(row, mask)
    for row, note in changes.notes.items():
        editor.add(row, {"nanguard": note})
    return editor.infos
