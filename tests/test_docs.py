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
from nanguard_env.options import Options

from .helpers import nanguard
from .incidents.test_format import SAMPLE
from .isolation import ROOT

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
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


def test_the_readme_sample_is_what_the_command_prints(monkeypatch):
    def steady(text):
        return re.sub(r"nanguard_incidents\S+", "FILE", text).replace("\\", "/").split()

    shutil.copytree(ROOT / "examples", "examples")
    command, sample = re.search(r"\$ nanguard (.*?)\n(.*?)```", read("README.md"), re.S).groups()
    monkeypatch.setenv("PYTHONUTF8", "1")
    assert steady(nanguard(*command.split(), "--max-seconds", 200).stdout) == steady(sample)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read(page)):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", read(path), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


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
