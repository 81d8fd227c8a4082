"""Bugs found before training: `check` against Gymnasium's and SB3's `check_env`."""

import re
import warnings

from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

import nanguard_env as ng
from tests.buggy_envs import BUGGY, origin_line
from tests.gymnasium_ids import HEALTHY_IDS

TRIES = 5
"""The checkers sample their actions, so each gets several tries, and any success counts."""


def checker_finds(checker, make):
    """Whether it raises, or warns of a value. Its advice about spaces does not count."""
    for seed in range(TRIES):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                env = make()
                env.action_space.seed(seed)
                checker(env, skip_render_check=True)
            except Exception:
                return True
        pattern = r"is a NaN|is an inf|not within the observation space|reward returned"
        if any(re.search(pattern, str(warning.message)) for warning in caught):
            return True
    return False


def main():
    print("| bug | Gymnasium | SB3 | `check` | origin |\n|---|---|---|---|---|")
    totals = [0, 0, 0, 0, 0]
    for env_class in BUGGY.values():
        found = [checker_finds(checker, env_class) for checker in (gymnasium_check, sb3_check)]
        findings = ng.check(env_class, max_steps=20_000, record_dir=None).findings
        line = findings[0].origin.line if findings and findings[0].origin else None
        origin = (
            "cannot tell"
            if line is None
            else "right"
            if line == origin_line(env_class)
            else "WRONG"
        )
        marks = [*found, bool(findings), origin == "right", any(found)]
        totals = [total + mark for total, mark in zip(totals, marks, strict=True)]
        cells = " | ".join("found" if mark else "" for mark in marks[:3])
        print(f"| {env_class.__doc__.rstrip('.')} | {cells} | {origin} |", flush=True)
    python_bugs = sum(origin_line(env_class) is not None for env_class in BUGGY.values())
    print(
        f"| **of {len(BUGGY)}** | {totals[0]} | {totals[1]} | {totals[2]} | "
        f"{totals[3]} of the {python_bugs} that a Python line makes |\n"
    )
    alarms = [name for name in HEALTHY_IDS if not ng.check(name, record_dir=None).ok]
    print(
        f"The two checkers together find {totals[4]}. With its full default budget, `check` "
        f"reports a fault in {len(alarms)} of {len(HEALTHY_IDS)} Gymnasium envs. {' '.join(alarms)}"
    )
