"""The calls of an env that has a guard in place. If that misreads one, the env's answer stands."""

import inspect
from typing import TYPE_CHECKING, Any

from .. import ledger
from ..errors import NanGuardError, NanGuardWarning
from ..faults import Fault, Inspection
from ..stack import innermost
from . import reasons
from .callers import own_caller
from .calls import UNMADE, Call, running
from .guards import Birth, make_guard, shapes_of
from .stand_ins import families, stand_in_for

if TYPE_CHECKING:
    from .keeper import Keeper

_CHORES_PERIOD = 256  # calls


class _StandAside(Exception):
    """Ends the guard's part in a call, before it has recorded or repaired anything."""


class Guarded:
    """It tells the `keeper` when the env needs another way."""

    def __init__(self, env: object, birth: Birth, keeper: "Keeper") -> None:
        self.guard, self._methods = make_guard(env, birth)
        self.guard.stand_in_place(self._review)
        self.name, self._keeper = type(innermost(env)).__name__, keeper
        self._family, self._shapes = families[type(env)], shapes_of(env)
        fill = self.guard.options.fill or {}
        self._is_intact = not fill  # the guard has had nothing to change, so far
        self._fills_actions = any(field.startswith("action") for field in fill)
        self._until_chores, self._has_stepped = 0, False

    def way(self, call: Call) -> Any:
        """Until there is something to repair, the script gets the very objects of the env."""
        name, env = call.method.__name__, call.env
        if running.met is not None:
            running.met.append(env)
        self._until_chores -= 1
        if self._until_chores < 0 or name == "reset":
            self._do_chores(env, name)
        call.takes_guards_arguments, running.call = self._fills_actions, call
        try:
            if name in env.__dict__:  # which the guard would call a second time
                raise TypeError(reasons.REPLACED.format(method=name))
            if call.args or name != "step":
                checked = self._methods[name](*call.args, **call.keywords)
            else:  # the env has its own name for the action
                keywords = dict(call.keywords)
                action = keywords.pop(next(iter(inspect.signature(call.function).parameters)), None)
                checked = self._methods[name](action, **keywords)
        except (NanGuardError, NanGuardWarning):
            raise
        except _StandAside:
            pass
        except Exception as error:
            if error is call.error:
                raise
            self._keeper.give_up(env, reasons.of_error(error))
        else:
            return call.result if self._is_intact and call.result is not UNMADE else checked
        finally:
            running.call = None
        return call.bare()

    def _do_chores(self, env: object, name: str) -> None:
        stand_in_for(type(env), self._family)  # the script may have patched or swapped the class
        if name.startswith("step"):
            if not self._has_stepped:
                ledger.enter(stepped={self.name: 1})
            self._until_chores, self._has_stepped = _CHORES_PERIOD, True

    def _review(self, faulty: list[Inspection], misread: Fault | None) -> None:
        """Raises, unless these are the env's faults and are this guard's to deal with."""
        call, keeper = running.call, self._keeper
        caller, error = own_caller(), faulty[0].raw.error
        is_malformed = any(fault.kind == "malformed" for fault in faulty[0].faults)
        if caller == "guard":
            keeper.hand_over(call.env)
        elif caller or call.has_wrong_arguments:
            pass
        elif is_malformed and shapes_of(call.env) != self._shapes:
            keeper.start_again()
        elif error is not None and error is not call.error and self._is_intact:
            keeper.give_up(call.env, reasons.of_error(error))  # from a call that only we make
        elif reason := reasons.of_misreading(self.guard, faulty, misread):
            keeper.give_up(call.env, reason)
        else:
            call.error = error
            self._is_intact &= error is not None or not faulty[0].faults
            return
        raise _StandAside
