import doctest
import importlib
import textwrap
from pathlib import Path

import pytest

from nanguard_env.cli.demo_env import Docking

from ..helpers import python
from ..test_docs import snippets

STAND_INS = """
from examples.maskable_ppo import Shelves as MyMaskedEnv
from tests.helpers import Scripted as MyEnv
if __name__ == "__main__":
"""


@pytest.mark.slow
def test_every_setup_runs():
    Path("setups.py").write_text(
        STAND_INS + textwrap.indent("\n".join(snippets("docs/setups.md")), "    ")
    )
    result = python("setups.py")
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("'faults': 0") == 3


@pytest.mark.slow
def test_the_readme_snippet_survives_a_faulty_env():
    names = {"MyEnv": Docking}
    exec(*snippets("README.md"), names)
    assert names["ng"].stats(names["env"])["faults"] > 0


@pytest.mark.parametrize("name", ["torch", "sb3", "rllib"])
def test_docstring_examples(name):
    failed, tried = doctest.testmod(importlib.import_module(f"nanguard_env.integrations.{name}"))
    assert (failed, tried > 0) == (0, True)
