import dataclasses
import doctest
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import nanguard_env as ng
from nanguard_env.cli.demo_env import Docking
from nanguard_env.faults.options import Options

from .incidents.test_format import SAMPLE
from .isolation import ROOT

WITH_EXAMPLES = [ng.guard, ng.register, ng.check, ng.ClampAction, ng.NormalizeAction]
WITH_EXAMPLES += [ng.CheckFinite, ng.RecordIncidents, ng.ClampObservation]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def snippets(page):
    return re.findall(r"```python\n(.*?)```", read(page), re.DOTALL)


@pytest.mark.parametrize("public", WITH_EXAMPLES)
def test_docstring_examples(public):
    failed, tried = doctest.testmod(sys.modules[public.__module__], optionflags=doctest.ELLIPSIS)
    assert (failed, tried > 0) == (0, True)


def test_the_options_page_has_every_option():
    listed = re.findall(
        r"^\| `(\w+)` \| `", read("docs/options.md").partition("## Faults")[0], re.M
    )
    assert listed == [field.name for field in dataclasses.fields(Options)]


def test_reading_a_file_with_numpy():
    names = {"path": SAMPLE}
    exec(*snippets("docs/incidents.md"), names)
    assert np.isnan(names["observation"][0])


class Mended(Docking):
    def _observe(self):
        return np.nan_to_num(super()._observe())


def test_the_regression_recipe_fails_until_the_env_is_fixed():
    Path("tests").mkdir()
    shutil.copy(SAMPLE, "tests/on_the_charger.npz")
    names = {"make_env": Mended}
    exec(*snippets("docs/errors.md"), names)
    names["test_the_robot_can_stand_on_its_charger"]()
    names["make_env"] = Docking
    with pytest.raises(AssertionError, match="Reproduced"):
        names["test_the_robot_can_stand_on_its_charger"]()
