"""Standing in for another library's attribute, for a while."""

import contextlib
from collections.abc import Iterator

_INHERITED = object()


@contextlib.contextmanager
def replaced(owner: object, name: str, stand_in: object) -> Iterator[None]:
    """Afterwards the owner is as it was, unless somebody else has replaced the attribute since."""
    own = vars(owner).get(name, _INHERITED)
    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        if vars(owner).get(name) is stand_in:
            if own is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, own)
