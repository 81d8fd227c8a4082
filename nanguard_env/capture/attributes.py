"""A snapshot of the plain values that an env and its wrappers hold, however deep."""

import enum
import inspect
import itertools
import re
import types
import zlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from ..libraries.gymnasium import BOOKKEEPING, RENDERER
from ..stack import innermost, layers
from ..user_code import UserCode
from ..values import is_torch, pack, unpack
from .arguments import NAMESPACES, is_secret, is_table
from .code import Code
from .generators import is_generator
from .places import entry_point_of
from .recipe import significant_wrappers

Address = tuple[Any, ...]
"""A layer's name or a label of `Code.shared`, and then attribute names, keys and positions."""

SCALARS = frozenset({bool, int, float, str, type(None)} | {np.dtype(c).type for c in "?bhilqefd"})
CUT_SHORT: Address = ("more attributes than fit",)
PASSED_OVER = re.compile(f"{BOOKKEEPING}|__.*__")
_DICTS = (dict, OrderedDict, defaultdict, Counter)
# What these hold is set afresh by reset, or has no bearing on a step.
_INERT = {"Box2D", "_io", "_thread", "logging", "matplotlib", "mujoco", "pygame", "pymunk", "re"}
# A snapshot is taken during training, so these bound its time whatever the env holds.
_ENTRY_BYTES, _ITEM_BYTES, _MAX_ENTRIES, _MAX_KEYS, _MAX_DEPTH = 80, 24, 2000, 32, 6
_COUNTED_NUMBERS = 1_000_000
_CHECKED_BYTES = 64_000_000  # of large data in one snapshot; past that, only sizes are compared


class Entry(NamedTuple):
    """One value. A holder's items are entries of their own, which follow it."""

    kind: str
    """A holder: "object", "dict" or "list". A whole value: "plain", "deque", "set", "pairs",
    "tensor", "enum" or "alias". Or one that cannot be put back: "large", "opaque", "function" or
    "private"."""
    checksum: int
    value: Any = None  # of one that is large, at birth: how many of its numbers are not finite
    in_place: bool = False  # it is the very object that was there when the guard was made


Snapshot = dict[Address, Entry]


def roots_of(env: object) -> dict[str, Any]:
    """The env as "self", and each wrapper by the name of its class."""
    roots = {"self": innermost(env)}
    for wrapper in significant_wrappers(env):
        name = type(wrapper).__name__
        roots[f"{name}{len(roots)}" if name in roots else name] = wrapper
    return roots


def read(holder: Any, key: Any) -> Any:
    """An item or an attribute, without running any of the holder's code."""
    if isinstance(holder, dict):
        return dict.get(holder, key)
    if isinstance(holder, list | tuple | deque):
        return holder[key]
    return holder.cell_contents if type(holder) is types.CellType else _own(holder).get(key)


class Attributes:
    """Takes snapshots of one env, each of at most `room` bytes."""

    def __init__(self, env: object, room: float) -> None:
        self.roots, self._env, self._room = roots_of(env), env, room
        self.code = Code(self.roots, UserCode(env))
        self._born: dict[Address, object] | None = None
        self._unchecked = 0

    def snapshot(self) -> Snapshot:
        """Nearest first, so that what does not fit is what lies deepest."""
        entries: Snapshot = {}
        found_at: dict[int, Address] = {id(layer): () for layer in layers(self._env)}
        found_at |= {id(layer): (name,) for name, layer in self.roots.items()}
        queue, labels = deque(self._tops()), set[str]()
        room, born, self._unchecked = self._room, {}, _CHECKED_BYTES
        while len(entries) < min(self._room / 2 / _ENTRY_BYTES, _MAX_ENTRIES):
            if len(labels) < len(shared := self.code.shared):  # a value can lead to more code
                queue += (((k,), read(*place)) for k, place in shared.items() if k not in labels)
                labels.update(shared)
            if not queue:
                break
            path, value = queue.popleft()
            if self._is_inert(path, value):
                continue
            if id(value) in found_at:
                if found_at[id(value)]:
                    entries[path] = entry_of("alias", found_at[id(value)])
                continue
            entry, cost, parts = self._describe(value)
            if entry.kind in ("object", "dict", "list"):
                found_at[id(value)] = path
                queue += (((*path, key), part) for key, part in parts)
            elif room - cost < self._room / 2:
                entry = Entry("large", entry.checksum)
            else:
                room -= cost
                if type(value) in (np.ndarray, list, set, deque, *_DICTS):
                    born[path] = value
                    entry = entry._replace(in_place=(self._born or born).get(path) is value)
            if entry.kind == "large" and self._born is None and self._unchecked >= 0:
                entry = entry._replace(value=count_bad(value))
            entries[path] = entry
        if queue:
            entries[CUT_SHORT] = Entry("opaque", 0)
        self._born = {(): None, **born} if self._born is None else self._born
        return entries

    def _tops(self) -> Iterator[tuple[Address, Any]]:
        stack = set(map(id, layers(self._env)))
        for name, layer in self.roots.items():
            own = _own(layer).items()
            yield from (((name, key), value) for key, value in own if id(value) not in stack)

    def _is_inert(self, path: Address, value: object) -> bool:
        if PASSED_OVER.fullmatch(str(path[-1])) or is_secret(str(path[-1]), value):
            return True
        module = str(type(value).__module__)
        is_ours = module.startswith("nanguard_env") and not isinstance(value, gym.Env)
        if is_ours or module.partition(".")[0] in _INERT or module.startswith(RENDERER):
            return True
        if is_generator(value) or isinstance(value, gym.Space | np.dtype | range | slice):
            return True
        if isinstance(value, type | types.ModuleType):
            self.code.include([value])
            return True
        return False

    def _describe(self, value: Any) -> tuple[Entry, float, Any]:
        """Its entry, the bytes that its value takes, and a holder's keys and items."""
        kind = type(value)
        if inspect.isroutine(value) or kind is np.ufunc:
            self.code.include([value])
            return Entry("function", entry_of("plain", _signs_of(value)).checksum), 0, ()
        if kind in _DICTS and len(value) <= _MAX_KEYS and {*map(type, value)} <= {str, int}:
            return entry_of("dict", kind.__name__), 0, list(value.items())
        limit = self._room / 4
        if kind in (deque, set, *_DICTS) and len(value) * _ITEM_BYTES > limit:  # so copy none of it
            return Entry("large", self._checksum(value)), 0, ()
        name, whole = _as_whole(value)
        cost = _weight(whole, limit)
        if cost is not None and cost <= limit:
            return entry_of(name, whole), cost, ()
        if cost is None and kind in (list, tuple, deque):
            items = enumerate(itertools.islice(value, _MAX_ENTRIES))
            return entry_of("list", (kind.__name__, len(value))), 0, list(items)
        if cost is not None or is_table(value):
            return Entry("large", self._checksum(whole)), 0, ()
        self.code.include([kind, value])
        is_known = str(kind.__module__).startswith(("gymnasium.", "pettingzoo."))
        is_known |= entry_point_of(kind) in NAMESPACES
        # A subclass of a library's class may keep its state where we cannot see it.
        if is_known or all(map(self._is_open, kind.__mro__)):
            return entry_of("object", kind.__name__), 0, list(_own(value).items())
        return Entry("opaque", zlib.crc32(kind.__name__.encode())), 0, ()

    def _is_open(self, kind: type) -> bool:
        is_frame = kind is object or kind.__module__ in ("abc", "typing", "gymnasium.core")
        return is_frame or self.code.user_code.has_class(kind)

    def _checksum(self, large: Any) -> int:
        if is_table(large):
            columns = [column for _, column in large.items()] if large.ndim == 2 else [large]
            return hash(tuple(self._checksum(np.asarray(column)) for column in columns)) % 2**32
        if not isinstance(large, np.ndarray):
            last = list(large[-4:]) if isinstance(large, list | tuple) else []
            if isinstance(large, dict):
                last = list(itertools.islice(reversed(large.items()), 4))[::-1]
            ends = [entry_of("plain", v).checksum for v in last if (_weight(v, 1e4) or 1e9) <= 1e4]
            return hash((len(large), *ends)) % 2**32
        self._unchecked -= large.nbytes
        if self._unchecked < 0 or large.dtype.kind not in "biufc":
            return large.size % 2**32
        return zlib.crc32(np.ascontiguousarray(large).data)


def entry_of(kind: str, value: object) -> Entry:
    """One with a copy of the value."""
    form, data = pack(value)
    return Entry(kind, zlib.crc32(data, zlib.crc32(ascii(form).encode())), unpack((form, data)))


def count_bad(value: Any, depth: int = 0) -> int:
    """How many NaNs and infinities it holds. Of containers within containers, a sample is read."""
    if is_table(value):
        columns = [column for _, column in value.items()] if value.ndim == 2 else [value]
        return sum(count_bad(np.asarray(column)) for column in columns)
    if isinstance(value, np.ndarray | np.floating | float):
        array = np.asarray(value)
        return array.size - int(np.isfinite(array).sum()) if array.dtype.kind == "f" else 0
    if is_torch(value):
        return int(value.isfinite().logical_not().sum())
    if not isinstance(value, list | tuple | deque | dict) or depth > 2:
        return 0
    items = value.values() if isinstance(value, dict) else value
    if len(items) <= _COUNTED_NUMBERS and {*map(type, items)} <= {int, float}:
        return sum(1 for item in items if item - item != 0)
    return sum(count_bad(item, depth + 1) for item in itertools.islice(items, _MAX_ENTRIES))


def _own(holder: object) -> dict[str, Any]:
    own = dict(getattr(holder, "__dict__", {}))
    for base in () if isinstance(holder, type) else type(holder).__mro__:
        for name in vars(base).get("__slots__", ()):
            if isinstance(slot := vars(base).get(name), types.MemberDescriptorType):
                try:
                    own[name] = slot.__get__(holder)
                except AttributeError:  # it is not set
                    continue
    return own


def _as_whole(value: Any) -> tuple[str, Any]:
    kind = type(value)
    if kind is deque:
        return "deque", (value.maxlen, list(value))
    if kind is set:
        return "set", sorted(value, key=repr) if len(value) <= _MAX_ENTRIES else list(value)
    if kind in _DICTS:
        return "pairs", list(value.items())
    if isinstance(value, enum.Enum):
        return "enum", (kind.__name__, value.name)
    if is_torch(value) and value.is_cpu and "bfloat" not in str(value.dtype):
        return "tensor", value.detach().numpy()
    return "plain", value


def _weight(value: Any, limit: float, depth: int = 0) -> float | None:
    """About how many bytes it takes, or None if it is not plain. It stops counting at the limit."""
    kind = type(value)
    if kind is np.ndarray or isinstance(value, np.generic):
        return _ITEM_BYTES + value.nbytes if value.dtype.kind in "biufc" else None
    if kind in SCALARS or isinstance(value, PurePath):
        return len(value) if kind is str else 0
    is_dict = kind is dict and {*map(type, value)} <= {str, int}
    if not (is_dict or kind in (list, tuple)) or depth > _MAX_DEPTH:
        return None
    total = 0.0
    for item in value.values() if is_dict else value:
        if (cost := _weight(item, limit - total, depth + 1)) is None:
            return None
        total += cost + _ITEM_BYTES
        if total > limit:
            break
    return total


def _signs_of(function: Any) -> str:
    """What tells one function from another, in any version of Python."""
    code = getattr(function, "__code__", None)
    numbers = [one for one in code.co_consts if type(one) in (int, float)] if code else []
    return ascii((getattr(function, "__name__", ""), code and code.co_names, numbers))
