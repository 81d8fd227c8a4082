"""Many packed values, in the form in which a file holds them."""

import array
from collections.abc import Iterable, Iterator

import numpy as np

from .packed import Form, Packed, size


class Series:
    """A list of packed values as a file holds it: two arrays, and a table of forms."""

    def __init__(self, forms: list[Form], index: np.ndarray, data: np.ndarray) -> None:
        self.forms, self.index, self.data = forms, index, data
        sizes = np.array([size(form) for form in forms], dtype=np.int64)
        self._starts = np.zeros(len(index) + 1, np.int64)
        np.cumsum(sizes[index], out=self._starts[1:])
        if data.dtype != np.uint8 or data.shape != (self._starts[-1],) or (sizes < 0).any():
            raise ValueError("its data does not match its forms")

    @classmethod
    def of(cls, values: Iterable[Packed]) -> "Series":
        numbers: dict[Form, int] = {}
        index, data = array.array("I"), bytearray()
        for form, raw in values:
            index.append(numbers.setdefault(form, len(numbers)))
            data += raw
        return cls(list(numbers), np.array(index, np.uint32), np.frombuffer(data, np.uint8))

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[Packed]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, at: int) -> Packed:
        form = self.forms[self.index[at]]
        return form, self.data[self._starts[at] : self._starts[at + 1]].tobytes()
