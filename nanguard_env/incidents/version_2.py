"""Reading format 2, which release 0.2 wrote. It holds its own text."""

from typing import Any

from ..values import Series, pack


def as_version_3(values: dict[str, Any], series: dict[str, Series]) -> None:
    """Move its recipe out of the values, into a series of its own."""
    series["recipe"] = Series.of([pack(values.pop("recipe"))])
