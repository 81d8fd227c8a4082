"""Arrays that may live on a device: torch's and JAX's. Neither library is imported for this."""

import contextlib
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import array_api_compat
import numpy as np

Keys = tuple[Any, ...]  # those that lead from a whole value to one of its parts
PLAIN_TYPES = frozenset({np.ndarray, bool, int, float, np.int64, np.float32, np.float64})
_TENSOR_TYPES: set[type] = set()  # those met so far


def is_torch(value: object) -> bool:
    """Whether it is a torch tensor."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_tensor(value: object) -> bool:
    """Whether it is a torch tensor or a JAX array."""
    return is_torch(value) or isinstance(value, getattr(sys.modules.get("jax"), "Array", ()))


def has_tensors(value: Any) -> bool:
    """Whether it is a tensor, or holds one."""
    if type(value) in PLAIN_TYPES:
        return False
    if type(value) in (list, tuple, dict):
        parts = value.values() if type(value) is dict else value
        return not PLAIN_TYPES.issuperset(map(type, parts)) and any(map(has_tensors, parts))
    return is_tensor(value) or any(has_tensors(part) for _, part in parts_of(value))


def library_of(array: object) -> Any:
    """Its own functions, which are quicker to call than those of the common interface."""
    if isinstance(array, np.ndarray):
        return np
    return sys.modules["torch" if is_torch(array) else "jax.numpy"]


def is_array(value: object) -> bool:
    """Whether it is an array of numbers, of any library."""
    if type(value) in _TENSOR_TYPES:
        return True
    if is_tensor(value):
        _TENSOR_TYPES.add(type(value))
        return True
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def mapped(change: Callable[[Any], object], value: Any) -> Any:
    """The value with each array in it changed. A container is copied only if its content is."""
    if is_array(value):
        return change(value)
    return rebuilt(value, {key: mapped(change, part) for key, part in parts_of(value)})


def parts_of(value: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a container; none, of anything else."""
    if type(value) is dict or isinstance(value, Mapping):
        return list(value.items())
    is_objects = isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.ndim == 1
    return list(enumerate(value)) if is_objects or isinstance(value, list | tuple) else []


def rebuilt(container: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same type, such as a TensorDict, with these in place of its own."""
    own = dict(parts_of(container))
    changed = {key: part for key, part in parts.items() if key not in own or part is not own[key]}
    if not changed:
        return container
    if isinstance(container, tuple):
        return tuple((own | changed).values())
    copy = container.copy() if hasattr(container, "copy") else own
    for key, part in changed.items():
        copy[key] = part
    return copy


def with_array(value: Any, path: Keys, leaf: object) -> Any:
    """A copy of `value` with `leaf` at `path`, in which each container keeps its type."""
    return rebuilt(value, {path[0]: with_array(value[path[0]], path[1:], leaf)}) if path else leaf


def arrays_in(value: Any, path: Keys = ()) -> dict[Keys, Any]:
    """The arrays in a value, of any library, by their paths."""
    if type(value) is not dict and is_array(value):
        return {path: value}
    found = {}
    for key, part in value.items() if type(value) is dict else parts_of(value):
        if is_array(part):
            found[(*path, key)] = part
        else:
            found.update(arrays_in(part, (*path, key)))
    return found


def on_host(value: Any) -> Any:
    """The value with a NumPy copy of each tensor, and a dict for each mapping."""
    if is_tensor(value):
        xp = array_api_compat.array_namespace(value)
        value = xp.astype(value, xp.float32) if "bfloat16" in str(value.dtype) else value
        return np.array(value.numpy(force=True) if is_torch(value) else value)
    parts = {key: on_host(part) for key, part in parts_of(value)}
    return parts if isinstance(value, Mapping) else rebuilt(value, parts)


def beside(model: Any, array: np.ndarray, dtype: object = None) -> Any:
    """A copy of the array, in the model's library and on its device."""
    xp, device = array_api_compat.array_namespace(model), array_api_compat.device(model)
    # Made in inference mode, it could be used nowhere else.
    usual = sys.modules["torch"].inference_mode(False) if is_torch(model) else None
    with usual or contextlib.nullcontext():
        return xp.asarray(np.array(array), dtype=dtype, device=device)


def like(model: Any, array: np.ndarray) -> Any:
    """A copy beside the model, in its dtype; or in float32, if that cannot hold the values."""
    xp, array = array_api_compat.array_namespace(model), np.asarray(array)
    with np.errstate(all="ignore"):
        if xp.isdtype(model.dtype, "real floating"):
            fits = np.abs(array).max(initial=0, where=np.isfinite(array)) <= _most(xp, model.dtype)
        else:
            fits = array.dtype.kind != "f"
        return beside(model, array, model.dtype if fits else xp.float32)


def restored(original: Any, copy: Any, changed: Any) -> Any:
    """What was `changed` of the `copy` that `on_host` made, put back into the original's types."""
    if changed is copy:
        return original
    if is_tensor(original):
        return changed if is_tensor(changed) else like(original, changed)
    own, copies = dict(parts_of(original)), defaultdict(object, parts_of(copy))
    if not own or is_array(changed):
        return changed
    parts = parts_of(changed)
    return rebuilt(
        original, {k: restored(own[k], copies[k], v) if k in own else v for k, v in parts}
    )


def writable(array: object) -> contextlib.AbstractContextManager[object]:
    """The context in which it can be written to. One made in inference mode needs that mode."""
    needs_mode = is_torch(array) and array.is_inference()  # type: ignore[attr-defined]
    return sys.modules["torch"].inference_mode() if needs_mode else contextlib.nullcontext()


def zero_if_bad(array: Any) -> Any:
    """A copy with 0 for what is not finite. It reads nothing from the device."""
    xp = array_api_compat.array_namespace(array)
    return xp.where(xp.isfinite(array), array, xp.zeros_like(array))


def _most(xp: Any, dtype: object) -> np.float64:
    return np.float64(xp.finfo(dtype).max)
