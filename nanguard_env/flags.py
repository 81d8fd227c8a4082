"""The options of the guard, as `nanguard run` spells them."""

import re

from . import ledger

# Each has what the help calls its value, and what the help says of it.
WITH_VALUE = {
    "on_fault": ("recover|raise", "whether to recover from a fault, or to stop at the first"),
    "record_dir": ("DIR", "the folder for incidents, or None to record nothing"),
    "max_magnitude": ("SIZE", "the largest value that is not a fault, or a dict of them by field"),
    "fill": ("DICT", "stand-ins for expected values, such as \"{'observation': {'posinf': 9}}\""),
    "fault_reward": ("REWARD", "what a repaired step pays"),
    "fault_budget": ("SHARE", "how frequent faults may be, or None for no limit"),
    "recover_from": ("NAMES", "exceptions that end only the episode, with commas between them"),
    "on_outlier": ("warn|repair|ignore", "what to do about a finite spike"),
    "max_incidents": ("N", "how many files a guard writes for each kind of fault and field"),
    "max_disk_mb": ("MB", "how large the folder of incidents may grow"),
    "max_history_mb": ("MB", "how much memory a guard may keep for replay"),
    "max_skips": ("N", "how many skipped updates in a row stop the run"),
    "max_log_std": ("CAP", "hold the policy's log_std at or under this"),
}
SWITCHES = {
    "check_masks": "do not check action masks",
    "annotate_info": "put no note into the info of a repaired step",
    "trace": "do not trace the env after a fault",
}
RECORD_DIR = "nanguard_incidents"  # by default
OF_THE_LEARNER = {"max_skips": 10, "max_log_std": None}  # with their defaults
_KEYWORD = rf"\b({'|'.join(WITH_VALUE | SWITCHES)})=(\{{.*\}}|'\w+'|[-+\w]+(?:\.\d[-+\w]*)?)"


def flag(option: str) -> str:
    """Such as --on-fault, or --no-trace."""
    return f"--{'no-' if option in SWITCHES else ''}{option.replace('_', '-')}"


def with_flag(advice: str) -> str:
    """Under the command, advice that names a keyword also shows how to give it there."""
    if ledger.folder is not None and "restart=" in advice:
        return f"{advice} `nanguard run` has no such option: write ng.guard(env, restart=...)."
    if ledger.folder is None or not (named := re.findall(_KEYWORD, advice)):
        return advice
    option, value = named[-1]
    value = f'"{value}"' if value.startswith("{") else value.strip("'")
    example = flag(option) if option in SWITCHES else f"{flag(option)} {value}"
    return f"{advice} A guard that `nanguard run` has added takes a flag, as in {example}."
