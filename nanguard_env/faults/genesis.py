"""Genesis's alarm. It freezes a row that diverges, and within ten substeps raises for them all."""

import contextlib
import inspect
from typing import Any

import numpy as np

from ..patches import replaced
from ..values.tensors import on_host


class GenesisAlarm:
    """The rows that the rigid solver of one scene has flagged."""

    def __init__(self, scene: Any) -> None:
        self._scene, self._solver = scene, scene.rigid_solver
        self._check = getattr(self._solver, "check_errno", bool)
        self._heard: dict[int, str] = {}

    @classmethod
    def find(cls, env: object, size: int) -> "GenesisAlarm | None":
        """That of the first scene that the env holds, if it has a row for each sub-env."""
        for held in getattr(env, "__dict__", {}).values():
            if inspect.getattr_static(held, "rigid_solver", None) is not None:
                with contextlib.suppress(AttributeError):  # it is an old one, or has no bodies
                    if len(held.rigid_solver.get_error_envs_mask()) == size:
                        return cls(held)
        return None

    def listening(self) -> contextlib.AbstractContextManager[None]:
        """In this block the scene does not raise for its flagged rows."""
        return replaced(self._solver, "check_errno", self._hear)

    def has_sounded(self) -> bool:
        """Call this after each call of the env. It leaves no flag to raise for."""
        if flagged := self._hear():
            self._clear(flagged)
        return bool(self._heard)

    def read(self) -> dict[int, str]:
        """By row, what Genesis has said since the last reading."""
        self.has_sounded()
        heard, self._heard = self._heard, {}
        return heard

    def _clear(self, rows: list[int]) -> None:
        """A write of their positions does that. A reset would also undo a random friction."""
        if hasattr(self._solver, "set_qpos"):
            self._solver.set_qpos(self._solver.get_qpos(envs_idx=rows), envs_idx=rows)
        else:
            self._scene.reset(envs_idx=rows)

    def _hear(self) -> list[int]:
        flagged = np.flatnonzero(on_host(self._solver.get_error_envs_mask())).tolist()
        if flagged:
            said = "Genesis has flagged the row"
            try:
                self._check()
            except Exception as error:  # only this says what the flags mean
                said = f"Genesis: {error}".removesuffix(".")
            self._heard |= dict.fromkeys(flagged, said)
        return flagged
