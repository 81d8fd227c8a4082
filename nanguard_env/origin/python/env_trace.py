"""The Python tracer, on an env that is running."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from ...faults import Fault, Inspection, Transition
from ...stack import layers, local_sub_envs
from ...user_code import UserCode
from .. import Origin, unknown
from ..bugs import Kin
from ..source import Birth, Source
from .answers import Answers
from .holders import Holder
from .labels import UNTRACED
from .numbers import as_floats, is_number, is_pandas, numbers_in
from .reading import origin_of, root_of, source_of, traced_fields
from .state import held_by, label_state
from .tracer import Tracer

_TABLE_SIZE = 12  # a holder of no more numbers than this may well be state that a step has spoilt
_MAX_DOUBTS = 3  # new faults whose value was there before the trace, until it gives up
_SINCE = "before the trace began"


class EnvTrace:
    """The code is swapped for each call alone, since a trainer may pickle it between calls."""

    def __init__(
        self, env: object, user_code: UserCode, kin: Kin, limit: float, birth: Birth
    ) -> None:
        tracer = kin.tracer()
        if tracer is None or tracer.limit > limit:
            tracer = Tracer(user_code, limit)
            kin.tracer = weakref.ref(tracer)
        self.limit, self._birth = tracer.limit, birth
        self.tracer = tracer
        self._sub_envs: list[Any] = local_sub_envs(env)
        # A batch of sub-envs only gathers what they return, so its own code is left as it is.
        wrappers = list(layers(env))[: -1 if self._sub_envs else None]
        tracer.user_code.add(env, *self._sub_envs)
        for layer in [*wrappers, *(layer for one in self._sub_envs for layer in layers(one))]:
            tracer.instrumenter.meet(layer)
        self._roots: list[Any] = [*self._sub_envs] if self._sub_envs else [env]
        self._known_files = 0
        self._stored: dict[Holder, list[tuple[object, list[np.ndarray]]]] = {}  # by each root
        self._answers = Answers(self._sub_envs, tracer)
        self._rewards: Any = None  # of a batch
        self._sizes: dict[Any, float] = {}  # of the latest call, unless it was faulty
        self._clock, self._steps, self._has_been_healthy = -1, 0, False
        self._was_step = self._has_stepped_well = False
        self._doubts: set[int] = set()  # the times of the new faults that showed nothing
        self._label_state(0)

    def call(self, function: Callable[[], Any], clock: int, seconds: float) -> Any:
        tracer = self.tracer
        if clock != self._clock:
            self._begin_step(clock)
        with contextlib.ExitStack() as stack:
            if "torch._dynamo" in sys.modules:  # or it would compile the twins
                from ..torch.tracer import uncompiled

                with contextlib.suppress(RuntimeError):  # as within a compiled function
                    stack.enter_context(uncompiled())
            stack.enter_context(self._answers.noted())
            stack.enter_context(tracer.instrumenter.swapped())
            stack.enter_context(tracer.tracing(clock, seconds))
            returned = function()
        self._sizes |= tracer.sizes
        self._was_step = type(returned) is tuple and len(returned) >= 4
        if self._was_step:
            self._rewards = returned[1]
        return returned

    def origin(self, fault: Fault, found: Inspection, is_new: bool) -> Origin | None:
        self._sizes = {}
        source = self._source_of(fault, found.raw)
        root, is_fresh = root_of(source), is_new or not fault.step
        # Large state that was there before the trace has grown somewhere that it has not seen.
        growing = (
            s for s in source.chain() if s.is_large_data and not self._is_as_it_was(s.holder)
        )
        root = next(growing, root)
        if root.kind == "stored":
            is_unchanged = self._is_as_it_was(root.holder)
            if not (is_unchanged and self._is_data(root.holder)):
                why = (
                    f"{root.element or root.holder.name} held it {_SINCE}, and no reset clears it."
                )
                has_seen_reset = is_unchanged and is_new and fault.step < self._steps
                origin = unknown(why, fault.step)
                return origin if has_seen_reset else self._doubt(origin, is_fresh)
            if not (is_fresh or is_pandas(self._value(root.holder))):
                return None  # a reset may yet show the line that fills it
        origin = origin_of(source, functools.partial(self._when, fault), _SINCE)
        if root is UNTRACED:
            return self._doubt(origin, is_new)
        # A healthy step must first show which large values are usual.
        is_early = np.isfinite(root_of(source).value) and not self._has_been_healthy
        return self._doubt(origin, is_fresh) if is_early and root.made else origin

    def _doubt(self, origin: Origin, counts: bool) -> Origin | None:
        if counts:
            self._doubts.add(self._clock)
        return origin if counts and len(self._doubts) >= _MAX_DOUBTS else None

    def _begin_step(self, clock: int) -> None:
        self._has_been_healthy |= bool(self._sizes)
        self._has_stepped_well |= bool(self._sizes) and self._was_step
        for site, size in self._sizes.items():  # what is large from its first sight on is usual
            self.tracer.routine.setdefault(site, size)
        self._clock, self._sizes, self._answers.latest = clock, {}, {}
        self._steps += 1
        with self.tracer.paused():
            self.tracer.labels.prune()
            self._label_state(clock)

    def _label_state(self, clock: int) -> None:
        """Again whenever more files are traced, as their modules may hold data."""
        tracer = self.tracer
        if self._known_files == len(tracer.instrumenter.files):
            return
        self._known_files = len(tracer.instrumenter.files)

        def earlier(_: Holder, value: object) -> Any:
            return {at: tracer.labels.of(number).sources for at, number in numbers_in(value)}

        for root in self._roots:
            for holder, value in label_state(tracer, held_by(root, tracer), clock, earlier):
                self._stored.setdefault(holder, []).append((root, self._bad_columns(value)))

    def _source_of(self, fault: Fault, raw: Transition) -> Source:
        labels, row = self.tracer.labels, raw.sub_env
        if row is not None:
            own = self._answers.latest.get((row, not fault.step))
            if source := own and source_of(fault, own):
                return source
            if isinstance(self._rewards, np.ndarray) and fault.field == "reward":
                raw = raw._replace(reward=self._rewards[row, ...])  # a view, which has the labels
        return source_of(fault, traced_fields(labels, raw, fault.field)) or UNTRACED

    def _bad_columns(self, value: object) -> list[np.ndarray]:
        """A copy of the columns that have bad values; for a list, of all its numbers."""
        if not is_number(value):
            return [as_floats(number) for _, number in numbers_in(value)]
        values, bad = as_floats(value), self.tracer.labels.badness_of(value)
        if values.ndim < 2:
            return [values]
        return [values[..., bad.any(axis=tuple(range(values.ndim - 1)))]]

    def _is_as_it_was(self, holder: Holder) -> bool:
        """Steps change an env's state, and leave its data alone."""
        for root, then in self._stored.get(holder, ()):
            now = self._bad_columns(holder.read(root))
            same = functools.partial(np.array_equal, equal_nan=True)
            if len(now) == len(then) and all(map(same, now, then)):
                return True
        return False

    def _value(self, holder: Holder) -> Any:
        return holder.read(self._stored[holder][0][0])

    def _is_data(self, holder: Holder) -> bool:
        """Whether it was bad at birth; where nobody looked then, whether it is like a table."""
        address = "self", *(key for _, key in holder.steps)
        value = self._value(holder)
        finite = [np.isfinite(as_floats(number)) for _, number in numbers_in(value)]
        was_bad = self._birth(address) if holder.root == 0 else None
        if was_bad is not None and not all(one.all() for one in finite):
            return was_bad
        if isinstance(holder.root, str) and self._has_stepped_well:  # so it spoils no state
            return True
        is_large = sum(one.size for one in finite) > _TABLE_SIZE
        return is_pandas(value) or (is_large and any(one.any() for one in finite))

    def _when(self, fault: Fault, call: int) -> tuple[int | None, str]:
        step = fault.step - (self._clock - call)
        if not 0 <= step <= fault.step:
            return None, "in an earlier episode"
        return step, f"at step {step}" if step else "at reset"
