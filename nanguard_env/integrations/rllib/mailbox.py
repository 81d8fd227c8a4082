"""Messages from RLlib's runners and learners to their driver.

They go through Ray's key-value store, so they outlive a runner that dies right after sending.
Several algorithms can share a token, as one loaded from a checkpoint does with the one that saved
it. So a driver claims each sender that has no driver yet, and reads only its own.
"""

import pickle
import secrets
import time
from typing import Any

import ray

from ...libraries import ray as store


class Mailbox:
    """Letters are read once. A board holds the latest figures of each sender."""

    def __init__(self, token: str) -> None:
        self._token, self._sender = token, secrets.token_hex(8)
        self._drivers: dict[str, bytes] = {}  # by sender

    def become_driver(self) -> None:
        """Claim the senders that have posted so far, and from now on any new ones."""
        self._drivers[self._sender] = self._sender.encode()
        store.put(self._key(f"driver/{self._sender}"), self._sender.encode())
        for board in ("envs", "learners"):
            self.read(board)

    def send(self, **letter: object) -> None:
        store.put(self._key(f"letter/{time.time_ns()}/{self._sender}"), pickle.dumps(letter))

    def post(self, board: str, figures: dict[str, Any]) -> None:
        """Replace this sender's figures on a board."""
        store.put(self._key(f"{board}/{self._sender}"), pickle.dumps(figures))

    def take(self) -> list[dict[str, Any]]:
        """Read the letters, and leave none there."""
        keys = self._keys("letter")
        letters = _values(keys)
        for key in keys:
            store.delete(key)
        return letters

    def read(self, board: str) -> list[dict[str, Any]]:
        """The figures of each sender that has the same driver as this one."""
        return _values(self._keys(board))

    def _keys(self, board: str) -> list[bytes]:
        own, keys = self._driver_of(self._sender), store.keys(self._key(f"{board}/"))
        return [key for key in keys if self._driver_of(key.decode().rpartition("/")[2]) == own]

    def _driver_of(self, sender: str) -> bytes | None:
        if sender not in self._drivers:
            key, own = self._key(f"driver/{sender}"), self._sender.encode()
            driver = store.get(key)
            if driver is None and self._drivers.get(self._sender) == own:
                driver = own
                store.put(key, own)
            if driver is not None:
                self._drivers[sender] = driver
        return self._drivers.get(sender)

    def _key(self, name: str) -> bytes:
        # Tune's trials share a config, and so a token, but each has its own placement group.
        group = ray.get_runtime_context().get_placement_group_id() if ray.is_initialized() else ""
        return f"nanguard/{self._token}/{group}/{name}".encode()


def _values(keys: list[bytes]) -> list[dict[str, Any]]:
    return [pickle.loads(value) for value in map(store.get, keys) if value is not None]
