import json
import os
import re
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from PIL import Image

import nanguard_env as ng
from nanguard_env.cli.main import main

from ..helpers import FREE, NAN, Scripted, bad, episode, files, nanguard
from ..incidents.test_format import SAMPLE
from ..replay import in_process

HOSTILE = "[bold]<script>$\\frac{$\x1b[2J"


@pytest.fixture
def folder():
    """Two incidents, one with a field that looks like markup, and one damaged file."""
    script = {3: {"observation": {HOSTILE: bad()["observation"]}}, 6: {"reward": NAN}}
    episode(
        ng.guard(Scripted(script, gym.spaces.Dict({HOSTILE: FREE}), good={HOSTILE: np.ones(3)}))
    )
    Path("nanguard_incidents/torn.npz").write_bytes(SAMPLE.read_bytes()[:900])


def as_json(capsys, *arguments):
    code = main([*map(str, arguments), "--json"])
    return code, json.loads(capsys.readouterr().out, parse_constant=pytest.fail)


def test_demo():
    result = nanguard("demo", env={**os.environ, "COLUMNS": "80"})
    assert result.returncode == 0, result.stderr
    assert "heading = offset / distance" in result.stdout
    assert "\x1b" not in result.stdout
    assert all(
        len(line) <= 80 or "/" in line or "\\" in line for line in result.stdout.splitlines()
    )


def test_list_goes_on_past_a_damaged_file_and_shows_text_as_text(folder, capsys):
    assert main(["list"]) == 0
    out = capsys.readouterr().out
    assert "[bold]<script>" in out
    assert "\x1b" not in out
    assert "torn.npz is damaged" in out
    code, data = as_json(capsys, "list")
    assert (code, [one["step"] for one in data["incidents"]], len(data["unreadable"])) == (
        0,
        [3, 6],
        1,
    )


def test_show(capsys):
    assert main(["show", str(SAMPLE)]) == 0
    assert "observation = [nan, nan, 0]" in capsys.readouterr().out
    assert as_json(capsys, "show", SAMPLE)[1]["observation"] == ["nan", "nan", 0]


def test_replay_exit_codes_and_json(capsys):
    code, data = as_json(capsys, "replay", SAMPLE)
    assert (code, data["reproduced"], data["origin"]["operation"]) == (0, True, "offset / distance")
    assert as_json(capsys, "replay", SAMPLE, "--env", "tests.helpers:Scripted")[0] == 1


def test_check_exit_codes(capsys):
    assert main(["check", "Pendulum-v1", "--max-steps", "300"]) == 0
    assert capsys.readouterr().out.endswith("Recommended: ng.guard(env)\n")
    code, data = as_json(capsys, "check", "tests.buggy_envs:DrainingTank", "--max-steps", 2000)
    assert (code, data["findings"][0]["fault"]["kind"]) == (1, "nan")


@pytest.mark.parametrize(
    "arguments",
    [
        ["show", "nanguard_incidents/torn.npz"],
        ["replay", "missing.npz"],
        ["list", "nowhere"],
        ["report", "nowhere"],
        ["check", "Nope-v0"],
        ["check", "nope.py:make"],
        ["check", "no_module:make"],
        ["check", "tests.helpers:nothing"],
    ],
    ids=" ".join,
)
def test_bad_input_exits_2_with_one_line_that_names_it(arguments, folder, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert Path(arguments[1].partition(":")[0]).name in line


def test_render():
    env = ng.guard("CartPole-v1", max_magnitude={"observation": 1.0})
    episode(env, 1, seed=0)
    path = min(files(), key=lambda path: ng.load(path).step)
    assert main(["replay", str(path), "--render", "out.gif"]) == 0
    with Image.open("out.gif") as gif:
        assert 3 <= gif.n_frames <= ng.load(path).step + 1


def test_render_says_when_the_env_cannot(capsys):
    assert main(["replay", str(SAMPLE), "--render", "out.gif"]) == 0
    assert "cannot render" in capsys.readouterr().err


def test_the_report_is_one_safe_self_contained_page(folder):
    assert main(["report", "nanguard_incidents", "--out", "page.html"]) == 0
    page = Path("page.html").read_text(encoding="utf-8")
    assert page.count('src="data:image/png') == page.count("nanguard replay ") == 2
    assert "&lt;script&gt;" in page
    assert "torn.npz is damaged" in page
    assert not re.search(r"<script|https?://|\x1b", page)


def test_reading_runs_no_env_code(tmp_path, monkeypatch):
    module = tmp_path / "noisy_module.py"
    module.write_text("from tests.helpers import Scripted\nclass Env(Scripted): pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    episode(ng.guard(__import__("noisy_module").Env({1: bad()})))
    module.write_text("raise SystemExit(7)")
    del sys.modules["noisy_module"]
    for arguments in (["list"], ["show", files()[0]], ["report"]):
        assert in_process.nanguard(*arguments).returncode == 0
    assert "SystemExit: 7" in in_process.nanguard("replay", files()[0]).stderr
