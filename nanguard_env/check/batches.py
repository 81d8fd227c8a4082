"""What `check` does differently for a batch."""

import dataclasses
from typing import Any

from ..batch.sub_envs import stats_of_sub_envs
from ..errors import NanGuardError
from ..faults import FLAGS, Fault
from ..options import Options
from ..origin import brief
from ..patches import replaced
from ..stack import has_sub_envs, has_workers, is_simulator
from .search import UNSEEN, Finding, Search


def options_for_batch(env: object, options: Options) -> Options:
    """A simulator's actions have no bounds to search within."""
    if has_sub_envs(env) and stats_of_sub_envs(env):
        raise NanGuardError(
            "The sub-envs are guarded, so this batch shows none of their faults. Check what makes "
            "one sub-env instead."
        )
    if is_simulator(env) and options.action_bounds == "auto":
        return dataclasses.replace(options, action_bounds=(-1, 1))
    return options


def review_batch(search: Search) -> list[str]:
    """The notes on the batch."""
    guard: Any = search.guard
    notes = [f"Each step was one of all {guard.size:,} sub-envs."]
    if search.findings and has_workers(guard.env):
        notes.append("To find the line that makes a fault, check what makes one sub-env.")
    if guard.limits.restart:
        notes.append("No way is known to restart one sub-env, so a lasting fault needs restart=.")
    return notes


def add_deciding_nans(search: Search) -> None:
    """Search a batch of torch's tensors once more, for a NaN that only decides an ending."""
    from ..origin.torch.decisions import DecisionTracer
    from ..origin.torch.wording import origin_of

    env: Any = search.guard.env
    tracer, step, found = DecisionTracer(), env.step, {}

    def traced_step(*args: object, **keywords: object) -> Any:
        tracer.forget_nodes()
        with tracer:
            returned = step(*args, **keywords)
        strategy, at = search.latest_call
        for flag, flags in zip(FLAGS, returned[2:-1], strict=False):
            if flag not in found and (source := tracer.deciding(flags)):
                origin = origin_of(source, [UNSEEN], at, in_env=True)
                found[flag] = Finding(Fault("unseen_nan", flag, step=at), strategy, None, origin)
        return returned

    with replaced(env, "step", traced_step):
        search.run()
    known = {brief(one.origin) for one in search.findings if one.origin}  # those are returned too
    search.findings += [
        one for one in found.values() if one.origin and brief(one.origin) not in known
    ]
