"""A warning about a bug, in a form that can go from a worker to the process that speaks for it."""

from typing import NamedTuple

from ..errors import warn


class News(NamedTuple):
    """The first fault of a bug, or its origin."""

    text: str
    bug: str
    place: str  # of its origin, in one line. Empty until that is known
    path: str | None  # of an incident


class Inbox:
    """Warns once of each bug and of each origin, however many processes have sent them."""

    def __init__(self) -> None:
        self.places: dict[str, str] = {}  # by bug

    def read(self, news: News) -> None:
        is_told = news.place in self.places.values() if news.place else news.bug in self.places
        self.places[news.bug] = news.place or self.places.get(news.bug, "")
        if not is_told:
            warn(news.text)
