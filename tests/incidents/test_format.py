import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nanguard_env as ng

from ..helpers import Scripted, bad, episode, files

SAMPLE = Path(__file__).with_name("version_1.npz")


def test_the_committed_sample_of_version_1_opens_whole_and_replays():
    incident = ng.load(str(SAMPLE))
    assert (incident.kind, incident.field, incident.index) == ("nan", "observation", (0,))
    assert (incident.env_name, incident.episode, incident.response) == ("Docking", 2, "bridged")
    assert (incident.action.tolist(), incident.env_action.tolist()) == ([1, 1], [0.5, 0.5])
    np.testing.assert_array_equal(
        incident.observation, np.float32([np.nan, np.nan, 0]), strict=True
    )
    assert [step.step for step in incident.recent] == list(range(incident.step + 1))
    assert incident.options["max_magnitude"] == 1e10
    assert ng.replay(SAMPLE).reproduced


def test_numpy_alone_reads_it():
    episode(ng.guard(Scripted({2: bad()})))
    with np.load(files()[0], allow_pickle=False) as file:
        arrays = dict(file)
    header = json.loads(arrays["header"].item())
    assert (header["version"], header["faults"][0]["step"]) == (1, 2)
    assert np.isnan(arrays["observation"]).tolist() == [False, True, False]


def with_header(**changes):
    with np.load(SAMPLE) as file:
        arrays = dict(file)
    header = {**json.loads(arrays["header"].item()), **changes}
    np.savez("odd.npz", **{**arrays, "header": np.array(json.dumps(header).encode())})


def bomb():
    archive = zipfile.ZipFile("odd.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1)
    with archive, archive.open("header.npy", "w") as member:
        for _ in range(52):
            member.write(bytes(10_000_000))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "cannot be read"),
        (lambda: Path("odd.npz").mkdir(), "is a folder"),
        (lambda: Path("odd.npz").write_text(""), "is damaged"),
        (lambda: np.savez("odd.npz", x=np.ones(3)), "not an incident file"),
        (lambda: np.savez("odd.npz", header=np.array([print], object)), "is damaged"),
        (lambda: with_header(version=2), "upgrade nanguard_env"),
        (lambda: with_header(faults=[]), "is damaged"),
        (bomb, "is larger than"),
    ],
)
def test_a_bad_file_gets_a_message_with_its_name(make, message):
    make()
    with pytest.raises(ng.NanGuardError, match=f"odd.npz.*{message}"):
        ng.load("odd.npz")


@given(st.data())
def test_damage_is_refused_or_harmless(data):
    raw = bytearray(SAMPLE.read_bytes())
    at = data.draw(st.integers(0, len(raw) - 1))
    raw[at] ^= data.draw(st.integers(1, 255))
    Path("odd.npz").write_bytes(raw[:at] if data.draw(st.booleans()) else raw)
    try:
        incident = ng.load("odd.npz")
    except ng.NanGuardError as error:
        assert "odd.npz" in str(error)
    else:
        original = ng.load(SAMPLE)
        assert (incident.faults, repr(incident.recent)) == (original.faults, repr(original.recent))
