"""`nanguard run`. It stays light, since its start is a part of every run's."""

import os
import shutil
import sys
from typing import Any

from ..flags import OF_THE_LEARNER, RECORD_DIR, SWITCHES, WITH_VALUE, flag
from ..readable import printable


def split(words: list[str]) -> tuple[list[str], list[str]]:
    """Ours, and those from a script on. argparse would take some of the second for its own."""
    if words[:1] != ["run"]:
        return words, []
    ours, rest, with_value = words[:1], words[1:], set(map(flag, WITH_VALUE))
    while rest and rest[0].startswith("-") and rest[0] not in ("-", "--", "-m"):
        length = 2 if rest[0] in with_value else 1
        ours.append("=".join(rest[:length]))  # or a value such as -1e3 would pass for an option
        del rest[:length]
    return ours, rest


def run(arguments: dict[str, Any], script: list[str], owns_process: bool) -> int:
    """Returns the script's exit code."""
    from ..run import launch, signals

    given = {name: one for name, one in arguments.items() if name in WITH_VALUE | SWITCHES}
    try:
        command, settings = _command(script), _settings(given)
        code = launch.launch(command, settings)
    except (ValueError, OSError) as error:
        print(f"nanguard run: {printable(str(error))}", file=sys.stderr)
        return 2
    return signals.end_like(code) if owns_process else code


def _command(words: list[str]) -> list[str]:
    if words in ([], ["--"], ["-m"]):
        raise ValueError("give it a script, a module after -m, or a command after --")
    if words[0] != "--":
        if words[0] not in ("-", "-m") and not os.path.exists(words[0]) and shutil.which(words[0]):
            raise ValueError(f"{words[0]} is a command. Write: nanguard run -- {words[0]} ...")
        return [sys.executable, *words]
    if program := shutil.which(words[1]):
        return [program, *words[2:]]
    if words[1].endswith(".py"):
        return [sys.executable, *words[1:]]
    raise ValueError(f"there is no command {words[1]}")


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    options = {name: value for name, value in given.items() if name not in OF_THE_LEARNER}
    learner = {name: given.get(name, default) for name, default in OF_THE_LEARNER.items()}
    if given:
        _check(options, learner)
    folder = options.get("record_dir", RECORD_DIR)
    folder = folder and os.path.abspath(os.path.expanduser(folder))  # trainers change directory
    return {
        "options": options | {"record_dir": folder},
        "learner": learner | {"record_dir": folder},
    }


def _check(options: dict[str, Any], learner: dict[str, Any]) -> None:
    from ..options import Options, finite, positive

    # The script's own exceptions can be imported only where it runs.
    built_in = [name for name in options.get("recover_from", ()) if "." not in name]
    Options.from_keywords(options | {"recover_from": built_in})
    positive("max_skips", learner["max_skips"])
    if learner["max_log_std"] is not None:
        finite("max_log_std", learner["max_log_std"])
