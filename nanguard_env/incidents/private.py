"""The user's cache folder, which has the text that an incident in a shared folder lacks."""

import contextlib
import os
import secrets
from pathlib import Path

MAX_FILES, MAX_BYTES = 10_000, 256_000_000


def path_of(key: str) -> Path:
    """Where the private file with this key is, if this machine has it."""
    import platformdirs  # which a healthy run never needs

    return platformdirs.user_cache_path("nanguard_env", appauthor=False) / f"{key}.npz"


def keep(key: str, data: bytes) -> None:
    """Write a file that only its owner can read. Past the limits, the oldest go."""
    path = path_of(key)
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{secrets.token_hex(4)}")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    _make_room(path)


def _make_room(newest: Path) -> None:
    others = []
    for path in set(newest.parent.iterdir()) - {newest}:
        with contextlib.suppress(OSError):  # another process is making room too
            stat = path.stat()
            others.append((stat.st_mtime_ns, stat.st_size, path))
    used = newest.stat().st_size
    for count, (_, size, path) in enumerate(sorted(others, reverse=True), 2):
        used += size
        if count > MAX_FILES or used > MAX_BYTES:
            with contextlib.suppress(OSError):
                path.unlink()
