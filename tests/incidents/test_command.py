import json
import shlex
from pathlib import Path

import numpy as np
import pytest

import nanguard_env as ng
from nanguard_env.incidents import quoted
from nanguard_env.incidents.archive import tuples
from nanguard_env.values import pack, unpack


def command_of_forged(version, text):
    """That of a released file whose recipe has this text wherever it names an env."""
    with np.load(Path(__file__).parents[1] / f"released/version_{version}/one_env.npz") as file:
        members = dict(file)
    header, series = json.loads(members["header"].item()), "recipe" if version > 2 else "values"
    value = unpack((tuples(header["forms"][series][0]), members[f"{series}_data"].tobytes()))
    recipe = value if version > 2 else value["recipe"]
    recipe.update(env_flag=f"--env {text}", needs_env_flag=True, needs_factory=True)
    recipe.update(factory={"target": text, "kwargs": {}}, notebook_name=text)
    header["forms"][series][0], data = pack(value)
    members[f"{series}_data"] = np.frombuffer(data, np.uint8)
    np.savez("forged.npz", **members | {"header": np.array(json.dumps(header).encode())})
    return shlex.split(ng.load("forged.npz").command())


@pytest.mark.parametrize("version", [1, 2, 3])
def test_no_text_from_a_file_becomes_a_command(version):
    assert command_of_forged(version, "x.py:f")[3:] == ["--env", "x.py:f"]
    for text in ["x.py:f; touch pwned", "$(touch pwned).py:f", "a.py:f\nrm x", "-x:f"]:
        assert command_of_forged(version, text) == ["nanguard", "replay", "forged.npz"]


def test_arguments_are_quoted_for_the_shell():
    assert quoted("runs/a (1).py:f", windows=False) == "'runs/a (1).py:f'"
    assert quoted(r"C:\my runs\a.npz", windows=True) == r'"C:\my runs\a.npz"'
    assert quoted(r"C:\runs\a.npz", windows=True) == r"C:\runs\a.npz"
