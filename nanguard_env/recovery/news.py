"""A warning about a bug, in a form that can go from a worker to the process that speaks for it."""

from typing import NamedTuple

from .. import ledger
from ..errors import warn


class News(NamedTuple):
    """The first fault of a bug, or its origin."""

    text: str
    bug: str
    place: str = ""  # of its origin, in one line, once that is known
    topic: object = None  # that origins share if they are told as one
    path: str | None = None  # of an incident


class Inbox:
    """Warns once of each bug and of each origin, however many processes have sent them."""

    current: "Inbox | None" = None  # that which this process's own guards send their news to

    def __init__(self) -> None:
        self.places: dict[str, str] = {}  # by bug
        self._topics: set[object] = set()

    def read(self, news: News) -> None:
        is_told = news.topic in self._topics if news.place else news.bug in self.places
        self.places[news.bug] = news.place or self.places.get(news.bug, "")
        self._topics.add(news.topic)
        if not is_told and ledger.is_first(news.topic if news.place else news.bug):
            warn(news.text)
