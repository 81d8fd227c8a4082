"""The guard for a batch that answers as a Gymnasium VectorEnv does."""

from typing import Any

import numpy as np

from ..faults import ABSENT
from ..spaces import Path, arrays_in, batch_of, get, row_count, row_of, with_rows
from ..values import mapped, zero_if_bad
from .finals import FINAL_KEYS, is_by_row, map_finals, read_finals, write_finals
from .guard import BatchGuard
from .infos import InfoEditor, Infos, masks_in
from .result import BatchResult, Changes, ended_rows, nan_rows


class VectorGuard(BatchGuard):
    """It follows the batch's mode of autoreset, and tells in the info what it has done."""

    final_key = FINAL_KEYS[0]  # until the batch shows which it uses
    is_mode_declared = True
    _ended: list[int] = []  # in the last step, where the next one resets them

    def reset(self, observations: Any, infos: Infos, rows: list[int]) -> tuple[Any, Infos]:
        """What to hand on of a call that has reset these rows."""
        if len(rows) < self.size and row_count(observations) == len(rows):  # as a pool returns
            own = {row: row_of(self._space, observations, at) for at, row in enumerate(rows)}
            whole = with_rows(self._space, batch_of(self._space, self._last_good), own)
            return mapped(lambda array: array[rows], self.reset(whole, {}, rows)[0]), infos
        result = BatchResult(observations, rows, masks_in(infos))
        self._ended = sorted({*self._ended} - {*rows})
        self.check_reset(result)
        if result.changes is not None:
            infos = self._told(infos, result.changes)
        return result.observations, infos

    def step(self, returned: Any) -> Any:
        """What to hand on of a step."""
        observations, rewards, terminated, truncated, infos = returned
        result = BatchResult(observations, [], masks_in(infos), rewards, terminated, truncated)
        if ended := ended_rows(terminated, truncated):
            result.unsure = nan_rows(terminated) + nan_rows(truncated)
        given = self._finals_in(infos)
        result.fresh = self._fresh_after(ended)
        if self.restarts.mode == "SameStep":
            result.finals = read_finals(self._space, given, ended, observations)
        unchecked = dict(result.finals) if result.finals else None
        self.check_step(result)
        if result.changes is not None:
            infos = self._told(infos, result.changes)
            if self.restarts.mode == "NextStep":
                self._ended = ended_rows(result.terminated, result.truncated)
        finals = result.finals
        if finals and any(one is not (unchecked or {}).get(row) for row, one in finals.items()):
            infos = self._with_finals(infos, given, result)
        if given is not None and not is_by_row(given):
            infos = self._scrubbed(infos, observations, result)
        return result.observations, result.rewards, result.terminated, result.truncated, infos

    def _finals_in(self, infos: Infos) -> Any:
        for key in FINAL_KEYS:
            if key in infos:
                self.final_key = key
                if not self.is_mode_declared:
                    self.restarts.mode = "SameStep"
                return infos[key]
        return None

    def _fresh_after(self, ended: list[int]) -> list[int]:
        """The rows that begin an episode in the step that has ended these."""
        if self.restarts.mode == "NextStep":
            fresh, self._ended = self._ended, ended
            return fresh
        return ended if self.restarts.mode == "SameStep" else []

    def _told(self, infos: Infos, changes: Changes) -> Infos:
        if not (changes.notes or changes.infos or changes.masks):
            return infos
        editor = InfoEditor(infos, self.size)
        # Only Gymnasium's own batches have that way, and an info of its own for each sub-env.
        for row, info in changes.infos.items() if self.restarts.at_next_step else ():
            last = editor.take(row)
            kept = {key: last[key] for key in ("final_obs", "final_info") if key in last}
            editor.add(row, info | ({"final_info": last} if row in changes.cut else kept))
        for row, mask in changes.masks.items():
            editor.set_mask(row, mask)
        for row, note in changes.notes.items():
            editor.add(row, {"nanguard": note})
        return editor.infos

    def _with_finals(self, infos: Infos, given: Any, result: BatchResult) -> Infos:
        if any(final is ABSENT for final in result.finals.values()):
            return infos  # the batch gives none for its own endings
        key, present = self.final_key, np.zeros(self.size, bool)
        present[list(result.finals)] = True
        marks = {f"_{key}": present} if given is None or f"_{key}" in infos else {}
        given = self._blank_finals(result.observations) if given is None else given
        return {**infos, key: write_finals(self._space, given, result.finals, self.size), **marks}

    def _blank_finals(self, observations: object) -> object:
        return np.full(self.size, None, object)

    def _scrubbed(self, infos: Infos, raw: object, result: BatchResult) -> Infos:
        """Stacked finals also have rows that go on, and may be left from an earlier step."""

        def as_handed_on(path: Path, final: np.ndarray) -> np.ndarray:
            own, repaired = get(raw, path), get(result.observations, path)
            if repaired is own or final.shape != np.shape(own):
                return final
            is_same = (final == own) | (final != final)
            is_same[list(result.finals)] = False
            return np.where(is_same, repaired, final)

        given = infos[self.final_key]
        if result.changes is not None:
            given = map_finals(self._space, given, as_handed_on)
        if not all(np.isfinite(one).all() for one in arrays_in(given).values()):
            given = mapped(zero_if_bad, given)
        return infos if given is infos[self.final_key] else {**infos, self.final_key: given}
