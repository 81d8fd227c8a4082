import io
import json
import tracemalloc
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
    assert (header["version"], header["faults"][0]["step"]) == (3, 2)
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
        (lambda: with_header(version=99), "upgrade nanguard_env"),
        (lambda: with_header(faults=[]), "is damaged"),
        pytest.param(bomb, "is larger than", marks=pytest.mark.slow),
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


def with_members(compression=zipfile.ZIP_DEFLATED, **members):
    with np.load(SAMPLE) as file:
        arrays = {**file, **members}
    with zipfile.ZipFile("odd.npz", "w", compression) as archive:
        for name, array in arrays.items():
            if not isinstance(array, bytes):
                np.save(stream := io.BytesIO(), array)
                array = stream.getvalue()
            archive.writestr(f"{name}.npy", array)


def with_recent(form, data=b""):
    with np.load(SAMPLE) as file:
        header, kept = json.loads(file["header"].item()), file["values_data"].tobytes()
    _, forms, names = header["forms"]["values"][0]
    forms.append(form), names.append("recent")
    header = np.array(json.dumps(header).encode())
    with_members(header=header, values_data=np.frombuffer(kept + data, np.uint8))


def claiming(shape):
    header = {"descr": "|u1", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream := io.BytesIO(), header)
    return stream.getvalue()


def understating_its_size():
    with_members(values_data=bytes(100_000_000))
    raw = Path("odd.npz").read_bytes()
    Path("odd.npz").write_bytes(raw.replace(*(n.to_bytes(4, "little") for n in (10**8, 200))))


BOMBS = {
    "rows of nothing": lambda: with_recent(["array", "|u1", [10**9, 0]]),
    "an array for a list": lambda: with_recent(["array", "|u1", [10**6, 4]], bytes(4 * 10**6)),
    "a dtype of no size": lambda: with_recent(["array", "|V0", [10**8, 4]]),
    "an index of no size": lambda: with_members(actions_index=np.zeros((10**9, 0), np.uint32)),
    "an index of bytes": lambda: with_members(actions_index=np.zeros(10**7, np.uint8)),
    "a shape with no data": lambda: with_members(marks_data=claiming((2 * 10**9,))),
    "a header of lists": lambda: with_members(header=np.array(b"[" + b"[]," * 4_000_000 + b"0]")),
    "a false size": understating_its_size,
    "bzip2": lambda: with_members(zipfile.ZIP_BZIP2),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_would_expand_is_refused_before_it_does(name):
    BOMBS[name]()
    assert Path("odd.npz").stat().st_size < 200_000
    tracemalloc.start()
    try:
        with pytest.raises(ng.NanGuardError, match=r"odd\.npz"):
            ng.load("odd.npz")
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()
