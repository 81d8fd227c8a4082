"""The user's text stays out of the folder and the report. Every secret here is made up."""

import collections
import dataclasses
import enum
import itertools
import os
import shutil
import stat
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nanguard_env as ng
from nanguard_env.cli.main import main
from nanguard_env.cli.report import page
from nanguard_env.incidents import private, private_file

from ..helpers import NAN, episode, files, said
from ..replay.tiers import slow_except

SETTING = None
_folders = itertools.count()


@dataclasses.dataclass
class Config:
    value: object


class Opaque:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return f"Opaque({self.value})"


Pair = collections.namedtuple("Pair", "first second")


class Keeper(gym.Env):
    """Keeps what it is given. Its third step pays NaN in the mode "hard", or raises."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))
    shared = None

    def __init__(self, given=None, mode="hard", **others):
        self.given, self.mode, self.others, self.later, self.error = given, mode, others, None, None

    def reset(self, *, seed=None, options=None, **keywords):
        super().reset(seed=seed)
        self.t, self.options = 0, options
        return np.zeros(1, np.float32), {"given": self.given}

    def step(self, action):
        self.t += 1
        self.latest = SETTING, self.shared, self.later
        if self.t == 3 and self.error:
            raise self.error
        reward = NAN if self.t == 3 and self.mode == "hard" else 0.0
        return np.zeros(1, np.float32), reward, False, self.t == 4, {"given": self.given}


class Labelled(gym.Wrapper, gym.utils.RecordConstructorArgs):
    def __init__(self, env, label):
        gym.utils.RecordConstructorArgs.__init__(self, label=label)
        super().__init__(env)
        self.label = label


LEAVES = {
    "text": str,
    "in a sentence": lambda text: f"postgresql://reader:{text}@db.invalid/prices",
    "long": lambda text: f"{text} " * 200,
    "bytes": str.encode,
    "bytearray": lambda text: bytearray(text.encode()),
    "path": Path,
    "NumPy's text": np.str_,
    "array": lambda text: np.array([text, "other"]),
    "array of bytes": lambda text: np.array([text.encode()]),
    "record": lambda text: np.array([(text, 1.0)], [("name", "U40"), ("size", float)]),
    "set": lambda text: {text},
    "key": lambda text: {text: 1.0},
    "key of a generator": lambda text: {text: np.random.default_rng(0)},
    "pair as a key": lambda text: {(text, 1): 1.0},
    "enum": lambda text: enum.Enum("Choice", {"first": text}).first,
    "cell": lambda text: pd.DataFrame({"name": [text, "other"], "size": [1.0, NAN]}),
    "category": lambda text: pd.Series([text], dtype="category"),
    "index": lambda text: pd.DataFrame({"size": [NAN]}, [text]),
    "exception": ValueError,
}
HOLDERS = {
    "list": lambda value: [1.0, value],
    "long list": lambda value: [value] * 300,
    "tuple": lambda value: (value,),
    "named tuple": lambda value: Pair(value, 2),
    "deque": lambda value: collections.deque([value]),
    "dict": lambda value: {"given": value},
    "large dict": lambda value: {"DSN": value, **{f"V{n}": n for n in range(60)}},
    "dataclass": Config,
    "namespace": lambda value: types.SimpleNamespace(value=value),
    "slots": Opaque,
    "closure": lambda value: lambda: value,
    "objects": lambda value: np.array([None, Config(value)]),
}


def argument(value, patch):
    return Keeper(value), {}


def registered(value, patch):
    patch.setitem(gym.registry, "Keeper-v0", gym.envs.registration.EnvSpec("Keeper-v0", Keeper))
    return gym.make("Keeper-v0", given=value, other=value, disable_env_checker=True), {}


def attribute(value, patch):
    env = Keeper()
    env.extra = value
    return env, {}


def global_(value, patch):
    patch.setitem(globals(), "SETTING", value)
    patch.setattr(Keeper, "shared", value)
    return Keeper(), {}


def command_line(value, patch):
    """It is kept for an env that is defined in the script."""
    Path("train.py").touch()
    patch.setattr(sys, "argv", ["train.py", "--db", str(value)])
    patch.setattr(sys.modules["__main__"], "__file__", "train.py", raising=False)
    return type("Mine", (Keeper,), {"__module__": "__main__"})(), {}


def exception(value, patch):
    env = Keeper()
    env.error = KeyError(value)
    return env, {}


def malformed(value, patch):
    class Failing(Keeper):
        def step(self, action):
            observation, *rest = super().step(action)
            return {"error": value} if self.t == 2 else observation, *rest

    return Failing(), {}


PLACES = [
    malformed,
    argument,
    registered,
    attribute,
    global_,
    command_line,
    exception,
    lambda value, patch: (Keeper(), {"options": {"given": value}}),
    lambda value, patch: (Keeper(), {"level": value}),
    lambda value, patch: (Labelled(Keeper(), value), {}),
    lambda value, patch: (Keeper(), {"later": value}),
]


def contents(folder):
    """Every name and every byte beneath it, also from inside archives."""
    for path in filter(Path.is_file, Path(folder).rglob("*")):
        yield from (os.fsencode(path.name), path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as file:
                yield from map(file.read, file.namelist())


def has(folder, text):
    forms = [text.encode(code) for code in ("utf-8", "utf-16-le", "utf-32-le")]
    return any(form in part for part in contents(folder) for form in forms)


def record(place, value, folder):
    with pytest.MonkeyPatch.context() as patch:
        bare, keywords = place(value, patch)
        env = ng.guard(bare, record_dir=folder, recover_from=KeyError)
        later = keywords.pop("later", None)
        env.reset(seed=0, **keywords)
        for _ in range(3):
            env.step(np.zeros(1, np.float32))
            env.unwrapped.later = later
    assert files(folder)


def holders_of(leaf):
    """Each holder comes as the inner one of some leaf, and as the outer one of another."""
    names, at = list(HOLDERS) * 3, list(LEAVES).index(leaf)
    return [names[at], names[at + 5]] if at < len(HOLDERS) else [names[at]]


def assert_it_stays_out(secret, value, leaf):
    folder = Path(f"folder_{next(_folders)}")
    for number, place in enumerate(PLACES):
        if place is malformed and leaf == "bytearray":
            continue  # in an observation, that is an array of uint8
        record(place, value, folder / str(number))
        assert not has(folder / str(number), secret), place


@pytest.mark.parametrize("leaf", slow_except(LEAVES, "key", "cell"))
def test_text_in_any_place_stays_out_of_the_folder(leaf):
    secret = "Zq81abcdef"  # as a key, it could be a name
    value = LEAVES[leaf](secret)
    if leaf in ("text", "key"):
        assert_it_stays_out(secret, value, leaf)
        assert_it_stays_out(f"{secret}-123", LEAVES[leaf](f"{secret}-123"), leaf)
    for holder in holders_of(leaf):
        value = HOLDERS[holder](value)
    assert_it_stays_out(secret, value, leaf)


SECRETS = st.from_regex(r"Zq81[a-z]{6}(-[0-9]{3})?", fullmatch=True)


@pytest.mark.slow
@given(SECRETS, st.sampled_from(list(LEAVES)), st.lists(st.sampled_from(list(HOLDERS)), max_size=2))
@settings(max_examples=25)
def test_text_stays_out_of_the_folder_however_it_is_nested(secret, leaf, holders):
    value = LEAVES[leaf](secret)
    for holder in holders:
        value = HOLDERS[holder](value)
    assert_it_stays_out(secret, value, leaf)


@pytest.mark.slow
def test_it_is_in_the_private_file_and_not_in_the_report(monkeypatch):
    monkeypatch.setattr(page, "MAX_PLOTTED", 1)  # text cannot be read from a picture anyway
    secret = "Zq81-made-up"
    for number, place in enumerate(PLACES):
        record(place, secret, folder := f"incidents/{number}")
        assert main(["export", str(files(folder)[0]), f"whole/{number}/file.npz"]) == 0
        assert has(f"whole/{number}", secret), place
    for folder in ("incidents", "whole"):
        assert main(["report", folder, "--out", f"{folder}.html"]) == 0
        assert secret not in Path(f"{folder}.html").read_text(encoding="utf-8")


def test_check_keeps_it_out_too():
    ng.check(lambda: Keeper("Zq81-made-up"), max_steps=50)
    assert ng.replay(files()[0], Keeper).reproduced and not has(".", "Zq81-made-up")


def test_what_is_named_as_a_secret_is_written_nowhere(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "--api-key", "Zq81-named"])
    env = Keeper({"password": "Zq81-named"}, token="Zq81-named")
    env.api_key = "Zq81-named"
    episode(ng.guard(env))
    assert not has(".", "Zq81-named") and not has(private_file(files()[0]).parent, "Zq81-named")


@pytest.fixture
def cache(monkeypatch, tmp_path_factory):
    """Returns a function that moves to another machine, with an empty cache."""

    def move():
        folder = tmp_path_factory.mktemp("cache") / "nanguard_env"
        monkeypatch.setattr(private, "path_of", lambda key: folder / f"{key}.npz")
        return folder

    return move


class Moded(Keeper):
    def __init__(self, mode):
        super().__init__(mode=mode)


def test_a_copy_under_another_name_finds_its_text():
    episode(ng.guard(Moded("hard")))
    shutil.move(files()[0], "copy.npz")
    assert ng.replay("copy.npz").reproduced and not ng.load("copy.npz").withheld


def test_another_machine_needs_an_env_or_an_export(cache, capsys):
    episode(ng.guard(Moded("hard")))
    assert main(["export", str(files()[0]), "whole.npz"]) == 0
    cache()
    result = ng.replay(files()[0])
    assert result.outcome == "impossible" and "nanguard export" in result.message
    assert "the argument mode" in ng.load(files()[0]).withheld
    assert ng.replay(files()[0], lambda: Moded("hard")).reproduced
    assert ng.replay("whole.npz").reproduced
    assert main(["export", str(files()[0]), "again.npz"]) == 2
    assert "the machine that recorded it" in capsys.readouterr().err


def test_a_damaged_private_file_leaves_the_incident_readable():
    episode(ng.guard(Moded("hard")))
    private_file(files()[0]).write_bytes(b"PK")
    assert ng.load(files()[0]).kind == "nan" and ng.load(files()[0]).withheld


@pytest.mark.skipif(os.name == "nt", reason="there, the folder's own permissions decide")
def test_only_its_owner_can_read_it(cache):
    folder = cache()
    episode(ng.guard(Moded("hard")))
    assert [stat.S_IMODE(p.stat().st_mode) for p in (folder, *folder.iterdir())] == [0o700, 0o600]


@pytest.mark.parametrize("limit", [{"MAX_FILES": 2}, {"MAX_BYTES": 2500}])
def test_the_oldest_private_files_make_room(cache, monkeypatch, limit):
    folder = cache()
    monkeypatch.setattr(private, *limit.popitem())
    for number in range(4):
        private.keep(str(number), bytes(1000))
        os.utime(private.path_of(str(number)), (number, number))
    assert sorted(path.stem for path in folder.iterdir()) == ["2", "3"]


def test_a_cache_that_cannot_be_written_warns_and_leaks_nothing(cache):
    cache().write_text("a file is in the way")
    with said() as messages:
        episode(ng.guard(Keeper("Zq81-made-up")))
    assert "was not kept" in " ".join(messages) and files() and not has(".", "Zq81-made-up")


def test_git_ignores_a_folder_that_we_have_made_and_no_other():
    Path("own").mkdir()
    for folder in ("made/here", "own"):
        episode(ng.guard(Keeper(), record_dir=folder))
    subprocess.run(["git", "init", "-q", "."], check=True)
    listing = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], text=True)
    assert [Path(line).parent.name for line in listing.split()] == ["own"]
