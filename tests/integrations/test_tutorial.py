"""Follows docs/tutorial.md as a reader would, and compares what is printed with the page."""

import re
from pathlib import Path

import pytest

from ..helpers import python
from ..test_docs import read

PROGRAMS = {"python": [], "nanguard": ["-m", "nanguard_env"], "pytest": ["-m", "pytest"]}


@pytest.mark.slow
def test_the_tutorial_goes_from_the_crash_to_a_passing_test(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    incident, exit_codes = None, []
    for language, block in re.findall(r"```(\w+)\n(.*?)```", read("docs/tutorial.md"), re.S):
        if language == "python":
            Path(block.split()[1]).write_text(block)
        elif language == "diff":
            kept, added = (line[1:] for line in block.splitlines(keepends=True))
            Path("tank.py").write_text(Path("tank.py").read_text().replace(kept, kept + added))
        for command, expected in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.M):
            program, *arguments = (incident if w == "FILE" else w for w in command.split())
            if program == "pytest":  # as on another machine
                monkeypatch.setenv("XDG_CACHE_HOME", str(Path("other").absolute()))
            result = python(*PROGRAMS[program], *arguments)
            output = result.stdout + result.stderr
            incident = incident or next(iter(re.findall(r"Incident: (.*)", output)), None)
            for line in expected.splitlines():
                pattern = ".*".join(map(re.escape, re.split(r"\.\.\.|FILE", line)))
                assert re.search(pattern, output), f"{command}: no {line!r} in\n{output[-3000:]}"
            exit_codes.append(result.returncode)
    assert exit_codes == [1, 0, 0, 0, 1, 0, 0]
