"""What decides whether a float error raises, and where an exception was raised."""

import linecache
from typing import Any

from ..errors import filters_in_force
from ..origin.float_errors import users_modes
from ..user_code import file_of, last_own_line


def conditions(error: Exception | None) -> dict[str, Any]:
    """As they are now. A filter is: whether it raises, its message, category and module."""
    filters = [
        (action == "error", _pattern(message), category.__name__, _pattern(module))
        for action, message, category, module, _ in filters_in_force()
    ]
    while filters and not filters[-1][0]:
        filters.pop()
    place = raised_at(error)
    return {"errstate": dict(users_modes()), "filters": filters, "raised_at": place and place[1:]}


def raised_at(error: Exception | None) -> tuple[str, str, str] | None:
    """The file, function and text of the user's line that is nearest to where it was raised."""
    if not (found := last_own_line(error)):
        return None
    frame, line = found
    return file_of(frame), frame.f_code.co_name, linecache.getline(file_of(frame), line).strip()


def _pattern(regex: Any) -> str:
    return getattr(regex, "pattern", regex) or ""
