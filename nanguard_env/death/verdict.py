"""Which side was finite, which weights or inputs are not, and the line if that can be found."""

import contextlib
import dataclasses
import linecache
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from ..compose import stats
from ..errors import NanGuardError
from ..last_words import may_be_of_numbers
from ..origin import Origin
from ..origin.outer_wrappers import OuterWrappers
from ..origin.source import Source
from ..readable import printable
from ..recovery import Stats
from ..user_code import GUARDS
from .scene import Pass, Scene

_BAD_NUMBERS = re.compile(
    r"\b(nan|inf)s?\b|Expected parameter|std >= 0|probability tensor", re.IGNORECASE
)
_PERHAPS = re.compile(r"\bis_?(nan|inf)\b|(\b|is_?)finite\b|LinAlgError", re.IGNORECASE)
TOPIC = "the death of the run"  # of its news, which several processes may send
_IS_EXPLAINED = "_nanguard_is_explained"
_WRITTEN = (
    "A bad gradient or another write did that. NanGuardCallback (SB3), guard_config (RLlib) and "
    "guard_optimizer (torch) skip such gradients, and name their line."
)


@dataclasses.dataclass
class Death:
    """What was found. Each text is whole sentences."""

    env: Stats | None = None  # the counts of the env that is nearest to the error
    input: str | None = None
    weights: str | None = None
    has_finite_pass: bool = False  # the policy's input and weights both were
    source: Source | None = None  # that a trace of the forward pass has found
    suspect: Origin | None = None


def look(
    error: BaseException, models: Sequence[Any] = (), last_pass: Pass | None = None
) -> Death | None:
    """None, unless it is an error of bad numbers that is yet to be explained.

    A trainer may name its `models`, and a `last_pass` for when the frames show none.
    """
    if not _is_of_bad_numbers(error) or vars(error).get(_IS_EXPLAINED):
        return None
    vars(error)[_IS_EXPLAINED], death = True, Death()
    with contextlib.suppress(Exception):  # frames can hold anything, and the error matters more
        _examine(_scene_of(error), death, list(models), last_pass)
    return death


def env_verdict(counts: Stats | None) -> str:
    """What the guard's counts say of the env."""
    if counts is None:
        return "the env is not guarded, so it cannot be ruled out"
    steps, fields = counts["steps"], counts["by_field"].items()
    policys = sum(count for field, count in fields if field.partition(".")[0] == "action")
    faults = counts["faults"] - policys
    span = f"for all {steps:,} steps" if steps else "at its reset"
    verdict = f"the env's output was finite {span}"
    if faults > 0:
        verdict = f"the env had {faults:,} faults in {steps:,} steps"
        verdict += ", which the guard kept from the learner"
    outliers = counts["outliers"]
    return f"{verdict}, with {outliers:,} outliers handed on" if outliers else verdict


def spoilt_weights(named: dict[str, Any], model: str = "") -> str | None:
    """A sentence, if any of these parameters is not finite."""
    bad = [name for name, one in named.items() if not one.isfinite().all()]
    if not bad[1:]:
        return f"The parameter {bad[0]} is not finite." if bad else None
    if len(bad) == len(named):
        return f"None of the {len(bad)} parameters{model and f' of {model}'} is finite."
    return (
        f"{len(bad)} of the {len(named)} parameters are not finite, such as {bad[0]} and {bad[-1]}."
    )


def message(death: Death) -> str:
    """The whole verdict, where no learner's guard has more to add."""
    origin, cause = death.suspect, death.input or (death.weights and f"{death.weights} {_WRITTEN}")
    if death.source is not None:
        from ..origin.torch.wording import origin_of

        origin = origin_of(death.source, [], 0)
    sides = [env_verdict(death.env)] if death.env else []
    sides += ["the policy's input and weights were finite"] if death.has_finite_pass else []
    verdict = f" Verdict: {'; '.join(sides)}." if sides else ""
    lines = [
        cause,
        f"Origin: {origin}" if origin else None,
        f"The run died of bad numbers.{verdict}",
    ]
    return printable("\n".join(filter(None, lines)))


def _is_of_bad_numbers(error: BaseException) -> bool:
    if isinstance(error, NanGuardError):  # any other of ours has its verdict
        return bool(re.search("^The policy sent (NaN|-?inf)", str(error)))
    if not may_be_of_numbers(error):
        return False
    lines = [(frame.f_code.co_filename, at) for frame, at in traceback.walk_tb(error.__traceback__)]
    if any(file.startswith(GUARDS) for file, _ in lines):  # the env's, which its guard has told
        return False
    asserted = linecache.getline(*lines[-1]) if lines and type(error) is AssertionError else ""
    text = f"{type(error).__name__} {error} {asserted}"
    return bool(_BAD_NUMBERS.search(text) or (_PERHAPS.search(text) and _scene_of(error).has_bad()))


def _scene_of(error: BaseException) -> Scene:
    return Scene(traceback.walk_tb(error.__traceback__))


def _examine(scene: Scene, death: Death, models: list[Any], given: Pass | None) -> None:
    env = scene.env()
    with contextlib.suppress(ValueError):  # it has no guard, or its workers are gone
        death.env = stats(env)
    found, frame = scene.last_pass() or (given, None)
    owner = getattr(found.function, "__self__", found.function) if found else None
    models = models or [one for one in scene.models() if not owner or owner in [*one.modules()]]
    named = {name: one for model in models for name, one in model.named_parameters()}
    death.weights = spoilt_weights(named, type(models[0]).__name__ if len(models) == 1 else "")
    if found and not death.weights and (what := found.bad_input()):
        where = f" in `{frame.f_code.co_name}`" if frame else ""
        death.input = f"The policy's input{where} has {what}. {_maker(env, death.env)}"
        return
    death.has_finite_pass = bool(found and named and not death.weights)
    if found and death.has_finite_pass:
        death.source = _traced(found, models)
    if death.source is None and (variable := scene.first_bad_variable(frame, bool(death.weights))):
        name, site = variable
        why = f"This line is a suspect: it set `{name}`, which is NaN, from variables that are not."
        death.suspect = site.origin("suspect", why)


def _maker(env: object, counts: Stats | None) -> str:
    if counts is None:
        return "It comes from an env that has no guard, or from the code that prepares its data."
    wrappers = OuterWrappers(env)
    makers = wrappers.makers("observation")
    if wrappers.caught is None:
        makers.append("the code that prepares the policy's input")
    return f"It was made above the guard, by {' or by '.join(makers)}."


def _traced(last: Pass, models: list[Any]) -> Source | None:
    """Run the pass again. The caller may go on, so its buffers and generators are put back."""
    from ..origin.schedule import Allowance
    from ..origin.torch.tracer import Tracer

    torch, tracer = sys.modules["torch"], Tracer(Allowance())
    buffers = [(one, one.clone()) for model in models for one in model.buffers()]
    with torch.no_grad(), torch.random.fork_rng([]):
        with contextlib.suppress(Exception), tracer:
            last.function(*last.args, **last.keywords)
        for buffer, before in buffers:
            buffer.copy_(before)
    return tracer.latest
