"""Messages from RLlib's runners and learners to its driver.

They go through Ray's key-value store, so they outlive a runner that dies right after sending.
"""

import pickle
import secrets
import time
from typing import Any

import ray
from ray.experimental import internal_kv

_LOCAL: dict[bytes, bytes] = {}  # for a run that never starts Ray


class Mailbox:
    """Letters are read once. A board holds the latest figures of each process."""

    def __init__(self, token: str) -> None:
        self._token, self._sender = token, secrets.token_hex(8)

    def send(self, **letter: object) -> None:
        self._put(f"letter/{time.time_ns()}-{self._sender}", letter)

    def post(self, board: str, figures: dict[str, Any]) -> None:
        """Replace this process's figures on a board."""
        self._put(f"{board}/{self._sender}", figures)

    def take(self, board: str = "letter") -> list[dict[str, Any]]:
        """Read a board, or the letters, and leave nothing there."""
        return self.read(board, remove=True)

    def _key(self, name: str) -> bytes:
        # Tune's trials share a config, and so a token, but each has its own placement group.
        group = ray.get_runtime_context().get_placement_group_id() if ray.is_initialized() else ""
        return f"nanguard/{self._token}/{group}/{name}".encode()

    def _put(self, name: str, value: object) -> None:
        if ray.is_initialized():
            internal_kv._internal_kv_put(self._key(name), pickle.dumps(value))
        else:
            _LOCAL[self._key(name)] = pickle.dumps(value)

    def read(self, board: str, remove: bool = False) -> list[dict[str, Any]]:
        prefix = self._key(f"{board}/")
        if not ray.is_initialized():
            keys = [key for key in sorted(_LOCAL) if key.startswith(prefix)]  # threads add to it
            return [pickle.loads(_LOCAL.pop(key) if remove else _LOCAL[key]) for key in keys]
        values = []
        for key in sorted(internal_kv._internal_kv_list(prefix)):
            values.append(internal_kv._internal_kv_get(key))
            if remove:
                internal_kv._internal_kv_del(key)
        return [pickle.loads(value) for value in values if value is not None]
