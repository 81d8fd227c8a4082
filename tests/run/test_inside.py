"""The tests in inside/ need a process that the command has started, which is a costly one."""

import re

from ..helpers import nanguard
from ..isolation import ROOT


def run_inside(*files):
    paths = [ROOT / "tests/run/inside" / file for file in files]
    result = nanguard("run", "-m", "pytest", "-q", "-p", "no:cacheprovider", *paths, cwd=ROOT)
    assert result.returncode == 0 and re.search(r"\d+ passed", result.stdout), result.stdout[-9000:]


def test_envs_of_each_kind():
    run_inside("test_envs.py", "test_agents.py", "test_batches.py")
