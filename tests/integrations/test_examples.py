import os

import pytest

from ..helpers import python
from ..isolation import ROOT

RUN = """
import runpy, sys
from tests.learner.learners import is_finite
names = runpy.run_path(sys.argv[1], run_name="__main__")
model = names.get("model")
weights = names.get("weights") or getattr(model, "policy", model).state_dict()
assert weights and is_finite(weights)
"""
ENVS = {"runaway_point", "tank"}
SCRIPTS = sorted(path for path in ROOT.glob("examples/*.py") if path.stem not in ENVS)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.stem)
def test_it_trains_to_finite_weights(script, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(script.parent), prepend=os.pathsep)
    result = python("-c", RUN, script)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "'faults': " in result.stdout
