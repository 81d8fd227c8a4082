"""Playing an env until the run's own messages give an origin."""

import re
import warnings
from typing import NamedTuple

import numpy as np

import nanguard_env as ng
from nanguard_env.check.policies import Policy

from .buggy_envs import origin_line

STRATEGIES = "highest action held", "lowest action held", "zeros", "fast alternation"
EPISODES = 25
CELLS = {
    "PriceTable": r"self\.prices\[437, 1\]",
    "MarketFrame": r"column 'close', row 150",
    "ConstantFeature": r"self\.features\[0, 1\]",
}


class Heard(NamedTuple):
    ours: list  # the texts of our warnings, and of our error
    strategy: str | None


def episodes(env, strategy, count, is_over=lambda: False):
    rng = np.random.default_rng(0)
    for episode in range(count):
        policy, ended = Policy(strategy, rng), False
        env.reset(seed=None if episode else 0)
        while not (ended or is_over()):
            ask = getattr(env.unwrapped, "action_masks", lambda: None)
            ended = any(env.step(policy.act(env.action_space, None, ask(), ()))[2:4])
        if is_over():
            return


def heard_from(env_class):
    """What is said under the first way of playing that brings its fault about."""
    for strategy in STRATEGIES:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            env, errors = ng.guard(env_class(), recover_from=ZeroDivisionError), []

            def is_over(caught=caught):
                return any("Origin: " in str(one.message) for one in caught[-3:])

            try:
                episodes(
                    env, strategy, 10 * EPISODES if env_class.length < 200 else EPISODES, is_over
                )
            except ng.NanGuardError as error:
                errors.append(str(error))
        if ng.stats(env)["faults"]:
            ours = [str(one.message) for one in caught if one.category is ng.NanGuardWarning]
            return Heard(ours + errors, strategy)
    return Heard([], None)


def judge(env_class, texts):
    """One of "line", "cell", "cannot tell", "silent" and "WRONG"."""
    origin = next((text.partition("Origin: ")[2] for text in texts if "Origin: " in text), None)
    if origin is None:
        return "silent"
    if origin.startswith("Cannot tell"):
        return "cannot tell"
    if cell := CELLS.get(env_class.__name__):
        return "cell" if re.search(cell, origin) else "WRONG"
    line = re.search(r"^  \S.*:(\d+)$", origin, re.M)
    return "line" if line and int(line[1]) == origin_line(env_class) else "WRONG"
