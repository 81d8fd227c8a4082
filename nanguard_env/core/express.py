"""The commonest healthy step, in one function: a small array, one reward, and no mask.

In training, the trainer and the simulator push our code and objects out of the processor's caches,
so each that a step touches costs far more than on an idle env. This step touches few. It joins all
that it must keep into one row of bytes, and tests that row as one integer. The guard takes the rows
into its state and its journal later, many at a time.
"""

import dataclasses
import functools
import math
import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy import float64, ndarray

from ..faults import KEY, StepCheck
from ..spaces import ActionMap
from ..values import FLOAT_ERRORS, Form, quietly, size
from ..values.bits import BitTest, Run, bit_test

if TYPE_CHECKING:
    from .single import EnvGuard, StepResult

MAX_BYTES = 1024  # of an action or an observation. Beyond that, NumPy tests it sooner
MAX_STEPS = 512  # from one opening to the next
_INTEGERS: dict[Form, type] = {("python", "q"): int, ("scalar", "<i8", ()): np.int64}
_from_bytes = int.from_bytes
_join: Callable[[Any], bytes] = b"".join  # which reads arrays and NumPy's numbers too
_pack_float, _pack_int = struct.Struct("<d").pack, struct.Struct("<q").pack


class Model(NamedTuple):
    """A healthy step, as far as the express needs to know it."""

    action: Form
    observation: Form
    limits: tuple[float, float, float]  # the sizes that its action, view and reward may have


class Steps(NamedTuple):
    """Those that the express has passed."""

    model: Model
    actions: list[bytes]
    observations: list[bytes]
    rewards: list[float]


@dataclasses.dataclass(frozen=True, slots=True)
class _Plan:
    """Like envs share one, which so stays in the caches."""

    action_type: type
    action_dtypes: tuple[np.dtype]  # `in` is quicker than `==`, for the very same object
    action_shape: tuple[int, ...]
    action_test: BitTest
    dtypes: tuple[np.dtype]
    shape: tuple[int, ...]
    test: BitTest
    row: np.dtype


class Express:
    """It takes steps like the one that the guard has opened it for, and passes on any other."""

    __slots__ = (
        *("_alarm", "_convert", "_env", "_guard", "_model"),
        *("_plan", "_reads_masks", "_room", "_screen_reward", "rows"),
    )

    def __init__(self, guard: "EnvGuard", check: StepCheck, convert: ActionMap) -> None:
        self._guard = guard
        self._env: Any = guard.env
        self._convert, self._reads_masks = convert, check.masks.enabled
        self._screen_reward: Any = check.screen_reward
        self._model: Any = None
        self._plan: Any = None
        self._alarm: bytes | memoryview = b""
        self._room = 0  # the steps that it may yet take
        self.rows: list[bytes] = []

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        """A copy is closed, since the alarm is the memory of the original's simulator."""
        state = {name: getattr(self, name) for name in self.__slots__}
        return None, state | {"_alarm": bytes(self._alarm), "_room": 0}

    def step(self, action: Any) -> "StepResult":
        """Step the env."""
        plan = self._plan
        if self._room <= 0 or type(action) is not plan.action_type:
            return self._guard.step(action)
        sent = None
        try:
            if type(action) is not ndarray:
                sent = _pack_int(action)
            elif action.dtype in plan.action_dtypes and action.shape == plan.action_shape:
                sent = _join((action,))
        except (TypeError, struct.error):  # the array has strides, or the integer is huge
            pass
        magnitudes, carry, alarms = plan.action_test
        if sent is None or ((_from_bytes(sent, "little") & magnitudes) + carry) & alarms:
            return self._guard.step(action)
        try:
            action = self._convert(action)
        except FLOAT_ERRORS:
            action = quietly(self._convert)(action)
        try:
            result = seen, reward, terminated, truncated, info = self._env.step(action)
            goes_on = not (terminated or truncated)
        except Exception as error:
            return self._guard.take_over((self._model.action, sent), error=error)
        if (
            goes_on
            and type(seen) is ndarray
            and seen.dtype in plan.dtypes
            and seen.shape == plan.shape
            and not (self._reads_masks and isinstance(info, dict) and KEY in info)
        ):
            try:
                if type(reward) is not float64:  # which shows its bytes as it is
                    is_float = type(reward) is float
                    reward = _pack_float(reward if is_float else self._screen_reward(reward))
                row = _join((self._alarm, seen, reward, sent))
            except (TypeError, struct.error):  # the array has strides, or the reward is in doubt
                return self._guard.take_over((self._model.action, sent), result)
            magnitudes, carry, alarms = plan.test
            if not ((_from_bytes(row, "little") & magnitudes) + carry) & alarms:
                self.rows.append(row)
                self._room -= 1
                return result
        return self._guard.take_over((self._model.action, sent), result)

    def open(self, model: Model, alarm: ndarray | None, room: int) -> None:
        """Take up to `room` steps like the model, for as long as the alarm's bytes are all 0."""
        own: bytes | memoryview = b"" if alarm is None else alarm.data.cast("B")
        if model != self._model or len(own) != len(self._alarm):
            limits = tuple(map(_rounded_down, model.limits))
            self._model, self._plan = model, _plan(*model[:2], limits, len(own))
        self._alarm, self._room = own, room if self._plan else 0

    def stop(self) -> None:
        """Leave the next step to the guard. This may be called in the middle of one."""
        self._room = 0

    def close(self) -> Steps | None:
        """Stop, and return the steps that it has taken."""
        self._room = 0
        if not self.rows:
            return None
        rows, self.rows = np.frombuffer(_join(self.rows), self._plan.row), []
        return Steps(self._model, *(rows[name].tolist() for name in ("sent", "seen", "paid")))


@functools.lru_cache(maxsize=256)
def _plan(action: Form, seen: Form, limits: tuple[float, ...], alarm_bytes: int) -> _Plan | None:
    if min(limits) < 0 or not (_is_small(seen) and (action in _INTEGERS or _is_small(action))):
        return None
    action_type = _INTEGERS.get(action, ndarray)
    action = action if action_type is ndarray else ("array", "<i8", ())
    sent, observed = _run(action, limits[0]), _run(seen, limits[1])
    alarm, reward = (np.dtype("u1"), alarm_bytes, 0), (np.dtype("<f8"), 1, limits[2])
    tests = bit_test([sent]), bit_test([alarm, observed, reward])
    formats = f"V{alarm_bytes}", f"V{size(seen)}", "<f8", f"V{size(action)}"
    row = np.dtype({"names": ("alarm", "seen", "paid", "sent"), "formats": formats})
    return _Plan(action_type, sent[:1], action[2], tests[0], observed[:1], seen[2], tests[1], row)


def _is_small(form: Form) -> bool:
    """Whether it is a small array of little-endian real numbers."""
    is_real = form[0] == "array" and form[1][0] != ">" and form[1][1] in "biuf"
    return is_real and np.dtype(form[1]).itemsize <= 8 and 0 < size(form) <= MAX_BYTES


def _run(form: Form, limit: float) -> Run:
    return np.dtype(form[1]), math.prod(form[2]), limit


def _rounded_down(limit: float) -> float:
    """To a power of two, so that envs with like limits have one plan."""
    return math.ldexp(0.5, math.frexp(limit)[1]) if limit > 0 else limit
