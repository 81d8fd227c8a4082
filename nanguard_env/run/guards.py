"""Making the usual guard for an env that stays in its place, with its own spaces and actions."""

import dataclasses
import inspect
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym

from ..capture.attributes import PASSED_OVER
from ..capture.call_sites import Arguments, Callers
from ..compose import compose
from ..core.guard import Guard, guard_of
from ..errors import NanGuardError
from ..options import UNTOUCHED, Options
from ..spaces import walk
from ..stack import innermost, is_batch, is_old_gym
from . import reasons
from .agents import with_write_back
from .hooks import settings
from .stand_ins import Method, families, stand_in_for

_KEPT = {"observation_bounds": "keep", "action_bounds": UNTOUCHED}
every: weakref.WeakSet[Guard] = weakref.WeakSet()  # of this process


class Birth(NamedTuple):
    """What was seen of an env's making. A copy has had none."""

    arguments: Arguments | None = None
    attributes: dict[str, object] | None = None

    def was_touched(self, env: object) -> bool:
        """Whether the script has done something to the env since."""
        if (then := self.attributes) is None:
            return True
        now = ((k, value) for k, value in vars(env).items() if not PASSED_OVER.fullmatch(k))
        return any(then.get(k) is not value for k, value in now) or Callers().have_touched(env)


def make_guard(env: Any, birth: Birth) -> tuple[Guard, dict[str, Callable[..., Any]]]:
    """The guard, and the guarded form of each of the env's methods. It raises a refusal."""
    if is_old_gym(env):
        raise TypeError(reasons.OLD_GYM)
    family = families[type(env)]
    stand_in_for(type(env), family)  # again, as the script may have patched the class
    steps = (inspect.getattr_static(env, name, None) for name in ("step", "step_wait"))
    if not any(isinstance(step, Method) for step in steps):
        raise TypeError(reasons.REPLACED.format(method="step"))
    try:
        options = Options.from_keywords(settings["options"] | _KEPT)
    except ValueError as error:  # the command cannot check the script's own exceptions
        raise NanGuardError(f"nanguard run: {error}") from None
    if is_batch(env):
        options.recover_from = ()
    adapter = compose(env, dataclasses.replace(options, record_dir=None))
    guard = guard_of(adapter)
    base = innermost(env)
    guard.recipe.built_by(base, birth.arguments, birth.was_touched(base))
    guard.record_to(options)
    every.add(guard)
    return guard, with_write_back(
        {name: _method(adapter, name) for name in family.methods}, adapter
    )


def shapes_of(env: object) -> list[object]:
    """Those of its spaces, as they are now. A curriculum may change them, also in place."""
    spaces = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    fields = (walk(space, "") for space in spaces if isinstance(space, gym.Space))
    return [(one.path, one.space.shape) for some in fields for one in some]


def _method(adapter: Any, name: str) -> Callable[..., Any]:
    """A simulator's adapter looks up the env's method whenever it is asked for its own."""
    if inspect.isfunction(getattr(type(adapter), name, None)):
        return getattr(adapter, name)
    return lambda *args, **keywords: getattr(adapter, name)(*args, **keywords)
