"""Linux's own limits on a process, which compiled code cannot get around."""

import contextlib
import ctypes
import os
import struct
import sys

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446  # these system calls have one number everywhere
_NO_NEW_PRIVILEGES, _PATH_BENEATH, _CONNECT_TCP = 38, 1, 1 << 1
# Writing, removing and making files, in version 1; moving in version 2; truncating in version 3.
_WRITES = [0b1_1111_1111_0010, 1 << 13, 1 << 14]


def version() -> int:
    """That of Landlock's interface, or 0 where there is none."""
    return max(_call(_CREATE, None, 0, 1), 0) if sys.platform == "linux" else 0


def confine(folders: list[str]) -> bool:
    """For good, this thread and all that it starts write only there. Returns whether it took.

    From version 4 they make no TCP connection either.
    """
    if (known := version()) < 2:  # the first forbids all moves between folders
        return False
    writes = sum(_WRITES[:known])
    handled = struct.pack("QQ", writes, _CONNECT_TCP) if known >= 4 else struct.pack("Q", writes)
    if (rules := _call(_CREATE, handled, len(handled), 0)) < 0:
        return False
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):
            opened = os.open(folder, os.O_RDONLY)
            _call(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", writes, opened), 0)
            os.close(opened)
    ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_confined = _call(_RESTRICT, rules, 0) == 0
    os.close(rules)
    return is_confined


def _call(*arguments: int | bytes | None) -> int:
    words = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    return ctypes.CDLL(None).syscall(*words)
