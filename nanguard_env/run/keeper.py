"""Each env has a keeper, which decides whether it is guarded in place, and takes its calls."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from .. import ledger
from ..adapters.refusals import refusal
from ..capture.call_sites import Callers
from ..core.guard import Guard
from ..errors import NanGuardError
from ..origin.bugs import current_kin
from ..origin.outer_wrappers import first_non_finite
from ..recovery import Stats, total
from ..stack import innermost, is_a, is_batch, is_old_gym, layers
from . import reasons
from .attributes import keep_beside
from .callers import own_caller
from .calls import Call, running
from .guarded import Guarded
from .guards import Birth
from .stand_ins import families

_LIGHT_STEPS = 1000  # of a copy, until it gets a guard although it has had no reset or NaN
_AEC = "pettingzoo", "AECEnv"


class Keeper:
    """Its `way` takes each outermost call of the env. The first call chooses that way."""

    def __init__(self) -> None:
        self.way: Callable[[Call], Any] = self._first
        self.on_guard: Callable[[Guard], object] | None = None
        self._guarded: Guarded | None = None
        self.birth = Birth()
        self._light_steps, self._has_run = _LIGHT_STEPS, False

    @property
    def guard(self) -> Guard | None:
        return self._guarded.guard if self._guarded else None

    @property
    def is_left(self) -> bool:
        return self.way == self._bare

    def stats(self) -> Stats:
        """Its guard's counts, which are 0 until it has one."""
        return self.guard.stats() if self.guard else total([])

    def build(self, call: Call) -> None:
        """Call `__init__`. An env that calls itself from there may not be whole yet."""
        env, arguments = call.env, None
        with contextlib.suppress(Exception):  # the run matters more
            arguments = Callers().given_to(call.function, call.args, call.keywords)
        self._take(self._through)
        try:
            if families[type(env)].is_batch:  # whose sub-envs are built within this
                call.make()
            else:
                call.bare()
        finally:
            self.start_again()
        self.birth = Birth(arguments, dict(vars(env)))

    def hand_over(self, env: object) -> None:
        """Leave the env to a guard of the script's own."""
        named = {f"{type(innermost(env)).__name__} under the script's own guard": 1}
        ledger.enter(envs=named, stepped=named)
        self._take(self._bare)

    def give_up(self, env: object, reason: str) -> None:
        """Let the env run as it would have, and say so."""
        self._take(self._bare)
        reasons.tell(type(env).__name__, reason)

    def start_again(self) -> None:
        """Choose anew at the next call."""
        self._take(self._first)

    def _take(self, way: Callable[..., Any]) -> None:
        """A way that has no guard."""
        if self._guarded is not None:
            ledger.enter(envs={self._guarded.name: -1})
        self.way, self._guarded = way, None

    # The ways.

    def _bare(self, call: Call) -> Any:
        """Any env that it holds is left alone too."""
        if running.met is not None:
            running.met.append(call.env)
        return call.bare()

    def _through(self, call: Call) -> Any:
        """The envs that it holds are guarded, in its place."""
        return call.make()

    def _first(self, call: Call) -> Any:
        env = call.env
        if _is_wrapper(env):
            self._take(self._through)
            return call.make()
        if caller := own_caller():
            if caller == "guard":
                self.hand_over(env)
            return self._bare(call)
        if running.met is not None and refusal(env):  # the batch around it may yet be guarded
            return call.bare()
        if is_batch(env):
            return self._probing(call)
        is_copy = self.birth.attributes is None and not is_a(env, *_AEC)  # its step shows nothing
        if is_copy and not current_kin(type(env)):  # after a fault, each is needed for the trace
            self.way = self._lightly
            return self._lightly(call)
        return self._guard_from(call)

    def _lightly(self, call: Call) -> Any:
        """A planner makes thousands of copies, and drops each sooner than a guard is made."""
        if running.met is not None:
            running.met.append(call.env)
        self._light_steps -= 1
        if call.method.__name__ == "step" and self._light_steps >= 0:
            if _is_finite(call.bare()):
                return call.result
            call.awaited = call.method
        return self._guard_from(call)

    def _probing(self, call: Call) -> Any:
        """A batch whose step calls other envs leaves the guarding to those."""
        env, name = call.env, call.method.__name__
        outer, met = running.met, list[object]()
        self.way, running.met = self._through, met
        try:
            call.make()  # a guard can still have the result afterwards
        finally:
            self.way, running.met, call.awaited = self._probing, outer, call.method
        if outer is not None:
            outer.append(env)
        if met and name.startswith("step"):
            self._take(self._through)
        elif not met and name == "step_wait":  # the guard has not seen its actions
            self._attach(env)
        elif not met and name != "step_async":
            return self._guard_from(call)
        return call.result

    def _guard_from(self, call: Call) -> Any:
        guarded = self._attach(call.env)
        return guarded.way(call) if guarded else call.bare()

    def _attach(self, env: object) -> Guarded | None:
        running.call = Call(None, None, (), {})  # a new guard looks at its env
        try:
            base = innermost(env)
            birth = keeper_of(base).birth if type(base) in families else self.birth
            self._guarded = guarded = Guarded(env, birth, self)
        except NanGuardError:
            raise
        except Exception as error:
            if self._has_run or not isinstance(error, AttributeError):  # a reset may set spaces
                self.give_up(env, reasons.of_error(error))
            return None
        finally:
            running.call, self._has_run = None, True
        self.way, self.birth, self._light_steps = guarded.way, Birth(), 0
        advice = dict.fromkeys(reasons.advice_on_actions(guarded.guard), "")
        ledger.enter(envs={guarded.name: 1}, advice=advice)
        if self.on_guard is not None:
            self.on_guard(guarded.guard)
        return guarded


def keeper_of(env: object) -> Keeper:
    """That of an env whose class has stand-ins."""
    if (keeper := getattr(getattr(env, "__dict__", None), "keeper", None)) is None:
        keeper = Keeper()
        if not keep_beside(env, keeper):
            keeper.give_up(env, reasons.NO_ROOM)
    return keeper


def stats_method(env: object) -> Callable[[], Stats]:
    """A batch's way to the counts of a sub-env that is guarded in place, or is yet to be."""
    return _of_sub_env(env).stats


def leave_method(env: object) -> Callable[[], None]:
    """The way in which a guard around a batch takes over such a sub-env."""
    return functools.partial(_of_sub_env(env).hand_over, env)


def _of_sub_env(env: object) -> Keeper:
    if type(env) not in families or keeper_of(env).is_left:
        raise AttributeError("It has no guard in place.")
    return keeper_of(env)


def _is_wrapper(env: object) -> bool:
    """A converter from turns to rounds is none, since it cannot end an episode within a round."""
    beneath = [one for one in list(layers(env))[1:] if type(one) in families]
    if is_a(env, "pettingzoo", "ParallelEnv"):
        return not all(is_a(one, *_AEC) for one in beneath)
    return not all(map(is_old_gym, beneath))


def _is_finite(step: Any) -> bool:
    with contextlib.suppress(Exception):
        return not first_non_finite(step[0], "") and not first_non_finite(step[1], "")
    return False
