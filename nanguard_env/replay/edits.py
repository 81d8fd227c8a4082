"""What somebody has changed in an env's code since an incident was recorded."""

from typing import Any

from ..capture.code import Code


class Edits:
    """`names` has the definitions whose syntax trees differ."""

    def __init__(self, then: dict[str, Any], now: Code) -> None:
        self._definitions = definitions = now.definitions()
        self.names = sorted(definitions.edited_since(then["definitions"]))
        recorded = then["class"], then["bases"]
        self.is_other_class = (now.kind.__name__, len(now.kind.__mro__)) != recorded
        is_changed = self.names or self.is_other_class
        new = definitions.new_since(then["definitions"]) if is_changed else []
        self._new = {name.rpartition(".")[2] for name in new}

    def reach(self, name: str) -> bool:
        """Whether they can have changed what this name holds, or what it does when called."""
        return not self._new.isdisjoint(self._definitions.reached_from(name))
