"""Reading format 1, which release 0.1 wrote. It has no snapshots, and a shorter recipe."""

from typing import Any

from ..values import NONE, Series


def as_version_2(values: dict[str, Any], series: dict[str, Series]) -> None:
    """Give it empty surroundings, and a factory in place of the text of an `--env` flag."""
    series["surroundings"] = Series.of([NONE, NONE])
    recipe = values["recipe"]
    recipe["factory"] = {"target": str(recipe.get("env_flag")).removeprefix("--env "), "kwargs": {}}
    recipe["needs_factory"] = bool(recipe.get("needs_env_flag"))
