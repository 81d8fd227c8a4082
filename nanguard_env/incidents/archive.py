"""Reading arrays from a zip file that may be built to exhaust the reader's memory."""

import io
import json
import math
import zipfile
from typing import Any

import numpy as np

from ..values import Series, footprint

MAX_BYTES, MAX_HEADER_BYTES = 512_000_000, 32_000_000
_JSON_ITEM_BYTES, _SERIES_ITEM_BYTES = 150, 16


class Refused(Exception):
    """The text says what is wrong with a file, and follows its name."""


class Archive:
    """Counts the memory that each part will take, before that part is expanded.

    A member of a later file takes the place of one with the same name.
    """

    def __init__(self, *files: zipfile.ZipFile) -> None:
        self._members = {one.filename: (file, one) for file in files for one in file.infolist()}
        self._spent = 0
        self.spend(sum(member.file_size for _, member in self._members.values()))

    def spend(self, cost: int) -> None:
        self._spent += cost
        if self._spent > MAX_BYTES:
            raise Refused(f"is larger than the {MAX_BYTES // 10**6} MB an incident may expand to")

    def header_text(self) -> bytes:
        if "header.npy" not in self._members:
            raise Refused("is not an incident file: it has no header")
        if self._members["header.npy"][1].file_size > MAX_HEADER_BYTES:
            raise Refused(f"has a header larger than {MAX_HEADER_BYTES // 10**6} MB")
        text = self.array("header").item()
        require(isinstance(text, bytes), "header")
        return text

    def header(self) -> Any:
        text = self.header_text()
        self.spend(_JSON_ITEM_BYTES * sum(map(text.count, b",[{")))
        return json.loads(text)

    def array(self, name: str) -> np.ndarray:
        file, member = self._members[f"{name}.npy"]
        # Only these two stop expanding at the size that the member claims to have.
        require(member.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED), "compression")
        with file.open(member) as opened:
            data = opened.read(member.file_size)  # at its end, zipfile verifies the checksum
        stream = io.BytesIO(data)
        require(np.lib.format.read_magic(stream) == (1, 0), name)
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        # `np.load` would set aside the memory that the shape asks for, whatever the file holds.
        require(len(shape) <= 1 and math.prod(shape) <= len(data), name)
        return np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape)

    def series(self, name: str, forms: list[Any]) -> Series:
        """A series, any one value of which can be unpacked within the limit."""
        index, forms = self.array(f"{name}_index"), list(tuples(forms))
        require(index.dtype == np.uint32 and index.ndim == 1, name)
        self.spend(_SERIES_ITEM_BYTES * len(index) + max(map(footprint, forms), default=0))
        return Series(forms, index, self.array(f"{name}_data"))


def tuples(value: object) -> Any:
    """A value from JSON, with tuples for its lists."""
    return tuple(map(tuples, value)) if isinstance(value, list) else value


def require(condition: bool, part: str) -> None:
    """Count the file as damaged unless the condition holds."""
    if not condition:
        raise ValueError(f"bad {part}")
