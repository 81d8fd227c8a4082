import os
import runpy

import pytest

from ..helpers import python
from ..isolation import ROOT
from ..learner.learners import is_finite

EXAMPLES = ROOT / "examples"
OTHERS = {"runaway_point", "tank", "rllib_ppo", "unedited"}  # two envs, and two with own tests
NAMES = sorted({path.stem for path in EXAMPLES.glob("*.py")} - OTHERS)
RUN_RLLIB = """
import runpy, sys
from tests.learner.learners import is_finite
weights = runpy.run_path(sys.argv[1], run_name="__main__")["weights"]
assert weights and is_finite(weights)
"""

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", NAMES)
def test_it_trains_to_finite_weights(name, monkeypatch, capsys):
    monkeypatch.syspath_prepend(EXAMPLES)
    model = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["model"]
    weights = getattr(model, "policy", model).state_dict()
    assert weights and is_finite(weights)
    assert "'faults': " in capsys.readouterr().out


def test_rllibs_trains_to_finite_weights(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES), prepend=os.pathsep)
    result = python("-c", RUN_RLLIB, EXAMPLES / "rllib_ppo.py")
    assert result.returncode == 0, result.stderr[-3000:]
    assert "'faults': " in result.stdout
