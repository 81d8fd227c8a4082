"""The screen for a batch that may return tensors. A healthy step reads from the device once."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from gymnasium import spaces

from ...faults import ABSENT, KEY
from ...spaces import Keys, get, require_known_fields, walk
from ...values import NONE, Packed, is_torch
from ...values.tensors import (
    arrays_in,
    beside,
    is_array,
    is_tensor,
    mapped,
    on_host,
    restored,
    with_array,
    zero_if_bad,
)
from ..guard import BatchGuard
from ..infos import Infos, masks_in
from ..layouts.finals import map_finals
from ..layouts.gymnasium import GymnasiumLayout
from ..result import nan_rows
from ..rows import from_paths
from ..screen import NumpyScreen
from .fields import FieldScreen
from .host import HostCopy
from .maps import TensorActions, TensorBounds, TensorFill
from .reading import Reader, layout_of
from .spaces import space_of


class TensorScreen(NumpyScreen):
    """The first observation shows whether there are tensors. With none, it is a NumpyScreen.

    To spare a read, it judges the actions together with what the env makes of them.
    """

    def __init__(self, layout: GymnasiumLayout, trusts_spaces: bool) -> None:
        """Unless it `trusts_spaces`, the first observation also shows what its space is."""
        self._layout, self._trusts_spaces = layout, trusts_spaces
        self._model: Any = None  # an empty tensor like the batch's, once it has shown one
        self._is_numpy = trusts_spaces
        self._has_seen_fields = False
        self._unjudged: dict[Keys, Any] = {}  # copies of the latest actions

    def fit(self, guard: BatchGuard) -> None:
        super().fit(guard)
        whole, self._reader = guard.whole, Reader()
        self._observations = FieldScreen(whole.observation, guard.size)
        self._actions = FieldScreen(whole.action, guard.size)
        self._rewards = FieldScreen(whole.reward, guard.size)
        self._objectives = FieldScreen(whole.objectives or whole.reward, guard.size)
        self._to_env = TensorActions(whole.env_action_space, guard.options)
        self._fill = TensorFill(whole.observed, "observation", guard.options)
        self._fill_reward = TensorFill(spaces.Box(0, 0, ()), "reward", guard.options)
        self._clips = {path: TensorBounds(low, high) for path, low, high in whole.clip.plan}

    def to_device(self, array: np.ndarray) -> Any:
        return array if self._model is None else beside(self._model, array)

    def admit(self, actions: object, guard: BatchGuard) -> tuple[Any, Packed]:
        if self._is_numpy:
            return super().admit(actions, guard)
        self._unjudged = {}
        if not (arrays := self._actions.arrays_of(actions)):  # a list, or of the wrong shape
            for_env, sent = super().admit(on_host(actions), guard)
            return restored(actions, None, for_env), sent
        copy = self._actions.ring.free
        for path, array in arrays.items():
            copy.put(path, array)
        self._unjudged = copy.arrays
        return self._to_env.map(actions, arrays), copy.packed

    def reset(self, returned: Any, rows: list[int], guard: BatchGuard) -> Any:
        self._find_model(returned[0])
        if self._is_numpy:
            return self._layout.reset(returned, rows, guard)
        return self._on_host(lambda copy: self._layout.reset(copy, rows, guard), returned, guard)

    def step(self, returned: Any, guard: BatchGuard) -> Any:
        if guard.last_good is NONE:
            self._find_model(returned[0])
        if self._is_numpy:
            return self._layout.step(returned, guard)
        if self._has_seen_fields and guard.is_calm() and (passed := self._passed(returned, guard)):
            return passed
        if self._unjudged:
            guard.inspect_sent()
        return self._on_host(lambda copy: self._layout.step(copy, guard), returned, guard)

    def _find_model(self, observations: object) -> None:
        if self._model is None:
            for tensor in filter(is_tensor, arrays_in(observations).values()):
                self._model, self._is_numpy = beside(tensor, np.zeros(0, np.float32)), False
                self._layout.note_tensors()
                return

    def _passed(self, returned: Any, guard: BatchGuard) -> Any:
        """What to hand on of a step that is surely healthy. None means: look carefully."""
        if self._whole.fills and (returned := self._filled(returned)) is None:
            return None
        observations, rewards, *flags, infos = returned
        observed = self._observations.arrays_of(observations)
        pay = self._objectives if getattr(rewards, "ndim", 0) > 1 else self._rewards
        paid = pay.arrays_of(rewards)
        if not (observed and paid and is_array(flags[0]) and is_array(flags[-1])):
            return None
        sent, given = self._unjudged, self._layout.finals_in(infos)
        finals = {} if given is None else {k: v for k, v in arrays_in(given).items() if len(v)}
        masks = self._masks_in(observed, infos, guard) if self._row.masks.enabled else None
        copied = [rewards, *flags]
        if masks is not None:
            copied += arrays_in(masks).values()
        measured = [rewards, *sent.values(), *observed.values(), *finals.values()]
        fields = self._observations.version, pay, pay.version, self._actions.version, not sent
        others = *[layout_of(one)[1:] for one in finals.values()], *map(layout_of, copied[1:])
        ends, copies = self._reader.read(measured, copied, fields + others)
        copy = self._observations.ring.free
        for path, array in observed.items():
            copy.put(path, array)
        observed_ends, count = ends[2 + 2 * len(sent) :], len(flags)
        if not (
            self._observations.admits(observed, observed_ends)
            and pay.admits(paid, ends)
            and (not sent or self._actions.admits(sent, ends[2:]))
        ):
            return None
        ended = (copies[1] if count == 1 else np.logical_or(copies[1], copies[2])).nonzero()[0]
        may_be_nan = len(ended) and not copies[1].dtype == copies[count].dtype == bool
        if may_be_nan and (nan_rows(copies[1]) or nan_rows(copies[count])):
            return None
        if masks is not None and self._may_lack_actions(masks, list(copies[count + 1 :])):
            return None
        if finals:
            ends = observed_ends[2 * len(observed) :]
            if len(ended) and not self._observations.admits_any(finals, ends):
                return None
            if not all(map(math.isfinite, ends)):  # the env has left those of an earlier step
                infos = {**infos, self._layout.final_key: mapped(zero_if_bad, given)}
                returned = *returned[:-1], infos
        kept = guard.accept(self._layout.fresh_after(ended.tolist()), copy.packed, copies[0])
        self._observations.ring.keep(kept)
        if sent:
            self._actions.ring.keep(kept)
        return self._changed(returned, self._clips, self._clip) if self._clips else returned

    def _masks_in(self, arrays: dict[Keys, Any], infos: Infos, guard: BatchGuard) -> Any:
        observed = {path: array for path, array in arrays.items() if KEY in path}
        asked = guard.call(guard.ask_masks) if guard.ask_masks else ABSENT
        in_infos = {key: infos[key] for key in (KEY, f"_{KEY}") if key in infos}
        return from_paths(self._row.observed, observed), in_infos, asked

    def _may_lack_actions(self, masks: tuple[Any, ...], copies: list[np.ndarray]) -> bool:
        observed, in_infos, asked = mapped(lambda _: copies.pop(0), masks)
        asked = asked if asked is ABSENT else list(asked)
        return bool(self._row.masks.suspects(observed, masks_in(in_infos), asked))

    def _filled(self, returned: Any) -> Any:
        """None, if its fields are not those that the screen knows."""
        observations, rewards, *rest = returned
        if not (self._observations.arrays_of(observations) and is_array(rewards)):
            return None
        returned = observations, self._fill_reward.apply((), rewards), *rest
        return self._changed(returned, self._fill.plan, self._fill.apply)

    def _changed(self, returned: Any, paths: Iterable[Keys], change: Callable[..., Any]) -> Any:
        """The step, with those fields of its observations changed, and of its final ones."""
        observations, *rest, infos = returned
        if (given := self._layout.finals_in(infos)) is not None:
            finals = map_finals(self._row.observed, given, change)
            infos = {**infos, self._layout.final_key: finals}
        for path in paths:
            observations = with_array(observations, path, change(path, get(observations, path)))
        return observations, *rest, infos

    def _clip(self, path: Keys, array: Any) -> Any:
        return self._clips[path].clip(array) if path in self._clips else array

    def _on_host(self, check: Callable[[Any], Any], returned: Any, guard: BatchGuard) -> Any:
        copy = HostCopy(returned)
        self._adopt_fields(copy.returned[0], guard)
        finals = self._layout.finals_in(returned[-1])
        if is_torch(self._model):
            guard.trace.show_tensors(guard.size, _by_field(returned[:-1], finals))
        faults = guard.fault_count
        checked = check(copy.returned)
        is_intact = faults == guard.fault_count
        return copy.put_back(checked, is_intact, self.to_device, self._layout.final_key)

    def _adopt_fields(self, observations: Any, guard: BatchGuard) -> None:
        """Check the fields that the batch returns, whether or not it declares them."""
        declared, actions = guard.check.declared_spaces
        is_binding = self._has_seen_fields or self._trusts_spaces
        space = space_of(observations, guard.size, declared, is_binding)
        if space is not None and [*walk(space, "")] != [*walk(declared, "")]:
            guard.use_spaces(space, actions)
        if not is_binding:
            require_known_fields(guard.options, [guard.check.observed], [actions])
        self._has_seen_fields = True


def _by_field(values: Any, finals: object) -> dict[str, list[Any]]:
    last, tensors = arrays_in(finals), {"reward": list(values[1:2])}
    for path, array in arrays_in(values[0]).items():
        name = ".".join(map(str, ("observation", *path)))
        tensors[name] = [array, last.get(path, last.get(()))]
    return tensors
