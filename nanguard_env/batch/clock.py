"""How far each row of a batch is into its episode."""

import numpy as np


class Clock:
    """It counts the batch's steps once, so that a step costs nothing for each row."""

    def __init__(self, size: int) -> None:
        self.calls = 0
        self._began = np.zeros(size, int)

    def begin_episode(self, rows: int | np.ndarray) -> None:
        self._began[rows] = self.calls

    def step_of(self, row: int) -> int:
        return self.calls - int(self._began[row])

    def longest_episode(self) -> int:
        return self.calls - int(self._began.min())
