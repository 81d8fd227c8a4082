"""The fields of a space, and options that are given by field."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from gymnasium import Space, spaces

from ..options import Options
from ..values import Keys, Packed, plain_key, unpack


class Field(NamedTuple):
    """A part of a space, with its dotted name and the keys that lead to it."""

    name: str
    path: Keys
    space: Space


def children(space: Space) -> list[tuple[Any, Space]] | None:
    """The keys and subspaces of a Dict or Tuple; None for any other space."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def walk(space: Space, name: str, path: Keys = ()) -> Iterator[Field]:
    """Every field of a space, containers included."""
    yield Field(name, path, space)
    for key, child in children(space) or ():
        yield from walk(child, f"{name}.{key}", (*path, key))


def boxes(space: Space, name: str) -> list[tuple[str, Keys, spaces.Box]]:
    """The name, path and space of each Box in a space."""
    return [(n, path, leaf) for n, path, leaf in walk(space, name) if isinstance(leaf, spaces.Box)]


def map_boxes(space: Space, name: str, change: Callable[[str, spaces.Box], Space]) -> Space:
    """The space with each Box changed. It is the same object if no Box changes."""
    if isinstance(space, spaces.Box):
        return change(name, space)
    old = children(space) or []
    new = [(key, map_boxes(child, f"{name}.{key}", change)) for key, child in old]
    if all(a[1] is b[1] for a, b in zip(old, new, strict=True)):
        return space
    if isinstance(space, spaces.Dict):
        return spaces.Dict(new)  # pairs keep their order; a dict would be sorted
    return spaces.Tuple([child for _, child in new])


def get(value: Any, path: Keys) -> Any:
    """The part of a value that `path` leads to."""
    for key in path:
        value = value[key]
    return value


def replace(value: Any, path: Keys, leaf: object) -> Any:
    """A copy of `value` with `leaf` at `path`. Only the containers on the way are copied."""
    if not path:
        return leaf
    key, child = path[0], replace(value[path[0]], path[1:], leaf)
    if isinstance(value, Mapping):
        return {**value, key: child}
    return (*value[:key], child, *value[key + 1 :])


def unpack_as(space: Space, packed: Packed) -> Any:
    """A packed value of the space. Packing makes text of a key such as an enum's member."""
    return with_own_keys(space, unpack(packed))


def with_own_keys(space: Space, value: Any) -> Any:
    """The value, with the space's own keys in place of those that stand for them."""
    parts = dict(children(space) or ())
    if isinstance(value, dict):
        own = {plain_key(key): key for key in parts}
        items = ((own.get(key, key), part) for key, part in value.items())
        return {key: with_own_keys(parts[key], v) if key in parts else v for key, v in items}
    if isinstance(value, tuple | list) and parts and len(value) == len(parts):
        return type(value)(map(with_own_keys, parts.values(), value))
    return value


def leaves(value: object, name: str) -> Iterator[tuple[str, Any]]:
    """The field names and leaves of a value, for when its space is not at hand."""
    if isinstance(value, Mapping | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(child, f"{name}.{key}")
    else:
        yield name, value


def require_known_fields(
    options: Options, observations: Iterable[Space], actions: Iterable[Space]
) -> None:
    """Raise if an option that is given by field names a field that these spaces lack."""
    observed = [field.name for space in observations for field in walk(space, "observation")]
    acted = [field.name for space in actions for field in walk(space, "action")]
    known = {"observation_bounds": observed, "action_bounds": acted}
    known["max_magnitude"] = known["fill"] = [*observed, *acted, "reward"]
    for label, option in options.pick(*known).items():
        for name in option if isinstance(option, Mapping) else ():
            if name not in known[label]:
                valid = ", ".join(dict.fromkeys(known[label]))
                raise ValueError(
                    f"{label} names the unknown field {name!r}. Valid fields: {valid}."
                )
