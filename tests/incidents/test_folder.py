import multiprocessing
import os
import tracemalloc
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from pettingzoo import ParallelEnv

import nanguard_env as ng
from nanguard_env.incidents.folder import Folder

from ..helpers import FREE, NAN, UNIT, ZERO, Scripted, bad, episode, files, incidents, python
from ..multi_agent_envs import Pair, TurnTaking


def fault_often(episodes=50, **options):
    warnings.simplefilter("ignore")
    env = ng.guard(Scripted({1: bad(), 5: {"reward": NAN}}), fault_budget=None, **options)
    for _ in range(episodes):
        episode(env, ZERO)
    return ng.stats(env)


def test_many_faults_leave_the_first_few_of_each_kind_and_field():
    assert fault_often(100)["faults"] == 200
    found = [(one.field, one.episode) for one in incidents()]
    assert found == [(field, n) for n in range(1, 6) for field in ("observation", "reward")]


def test_a_later_run_gets_files_of_its_own_and_changes_none():
    fault_often()
    for path in files():
        os.utime(path, (0, 0))
    before = {path: path.read_bytes() for path in files()}
    for _ in range(3):
        fault_often()
    assert len(files()) == 40
    assert all(path.read_bytes() == data for path, data in before.items())


def test_the_guards_of_one_run_share_a_quota():
    envs = [ng.guard(Scripted({1: bad()})) for _ in range(64)]
    for env in envs:
        episode(env)
    assert 15 <= len(files()) < 25


def limited(_):
    return fault_often(3, max_disk_mb=0.2, max_incidents=50)["incidents"]


@pytest.mark.slow
def test_eight_processes_leave_only_whole_files_within_the_disk_limit():
    with multiprocessing.get_context("spawn").Pool(8) as pool:
        written = sum(pool.map(limited, range(8), chunksize=1))
    assert 5 < len(incidents()) == written < 8 * 6
    assert sum(path.stat().st_size for path in files()) <= 200_000


def test_a_kill_in_mid_write_leaves_no_half_file_under_a_final_name():
    killed = python(
        "-c",
        "import os; from nanguard_env.incidents.folder import Folder\n"
        "Folder('out', 5, 5).put('a.npz', lambda f: (f.write(b'half'), f.flush(), os._exit(9)))",
    )
    assert killed.returncode == 9
    assert [path.name for path in files("out")] == ["a.npz.partial"]


def test_a_full_disk_warns_and_leaves_nothing():
    def write(file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with pytest.warns(ng.NanGuardWarning, match="No space left"):
        assert Folder("out", 5, 5).put("a.npz", write) is None
    assert files("out") == []


def test_an_unwritable_folder_warns_once_and_training_goes_on():
    Path("taken").write_text("a file, not a folder")
    env = ng.guard(
        Scripted({1: bad(), 3: bad()}), record_dir=Path("taken", "incidents"), annotate_info="text"
    )
    with pytest.warns(ng.NanGuardWarning) as caught:
        steps = episode(env)
    assert sum("Training goes on" in str(w.message) for w in caught) == 1
    assert (len(steps), "incident" in steps[0][4]["nanguard"]) == (10, False)


def test_a_fields_name_stays_out_of_the_path():
    key = "../a:b*\x1b[31m\n"
    script = {1: {"observation": {key: bad()["observation"]}}}
    with pytest.warns(ng.NanGuardWarning) as caught:
        episode(ng.guard(Scripted(script, Dict({key: FREE}), good={key: np.ones(3)})))
    assert incidents()[0].field == f"observation.{key}"
    assert not set(files()[0].name) & set("/:*\x1b\n")
    assert "\x1b" not in str(caught[0].message)


@pytest.mark.parametrize(
    ("shape", "length", "steps"),
    [
        pytest.param((3,), 5, 30_000, marks=pytest.mark.slow),
        pytest.param((3,), 10**9, 45_000, marks=pytest.mark.slow),
        ((84, 84, 4), 500, 2000),
    ],
)
def test_memory_stays_within_the_limit(shape, length, steps):
    inner = Scripted({}, Box(0, 255, shape, np.uint8), length=length, good=np.ones(shape, np.uint8))
    env = ng.guard(inner, max_history_mb=0.5)
    env.reset()
    tracemalloc.start()
    for _ in range(steps):
        if env.step(ZERO)[3]:
            env.reset()
        inner.received.clear()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 650_000  # the limit, and one step's work


def test_a_partial_file_takes_no_room_however_new():
    left = Path("nanguard_incidents/20200101-000000-nan-reward-1-00000000.npz.partial")
    left.parent.mkdir()
    left.write_bytes(bytes(2_000_000))
    assert fault_often(1, max_disk_mb=1)["incidents"] == 2
    assert left.stat().st_size == 2_000_000


LASTING = {step: {"reward": NAN} for step in (2, 3, 7, 8)}


@pytest.mark.parametrize("kind", [Scripted, Pair, TurnTaking, "batch"])
def test_a_lasting_fault_is_one_event(kind):
    batch = gym.vector.SyncVectorEnv([Scripted, lambda: Scripted(LASTING)])
    env = ng.guard(batch if kind == "batch" else kind(LASTING), max_incidents=9)
    env.reset()
    for _ in range(18 if kind is TurnTaking else 9):
        if kind is TurnTaking:
            env.step(ZERO if env.agent_selection == "b" else 0)
        else:
            env.step({Scripted: ZERO, Pair: {"a": 0, "b": ZERO}, "batch": [ZERO, ZERO]}[kind])
    assert (ng.stats(env)["faults"], len(files())) == (4, 2)


def test_a_fault_that_spreads_or_stops_the_run_gets_another_incident():
    episode(ng.guard(Scripted({2: {"reward": NAN}, 3: {"reward": NAN, **bad()}})))
    assert [(one.step, one.field) for one in incidents()] == [(2, "reward"), (3, "observation")]
    with pytest.raises(ng.NanGuardError):
        ng.guard(Scripted({0: bad()}), record_dir="resets").reset()
    assert [one.response for one in incidents("resets")] == ["retried", "raised"]


class Crowd(ParallelEnv):
    """Its agents join ten at a time, up to a hundred."""

    metadata = {}
    possible_agents = [f"agent_{number}" for number in range(100)]

    def __init__(self, length):
        self.length = length

    def observation_space(self, agent):
        return FREE

    def action_space(self, agent):
        return UNIT

    def reset(self, seed=None, options=None):
        self.t = 0
        return self.step({})[::4]

    def step(self, actions):
        self.t += 1
        self.agents = self.possible_agents[: 10 * self.t]
        values = np.ones(3, np.float32), 0.5, False, self.t > self.length, {}
        return tuple(dict.fromkeys(self.agents, value) for value in values)


@pytest.mark.parametrize("length", [15, 10**9])
@pytest.mark.slow
def test_memory_stays_within_the_limit_with_100_agents(length):
    def peak(steps, **options):
        env = ng.guard(Crowd(length), **options)
        env.reset()
        tracemalloc.start()
        for _ in range(steps):
            if any(env.step(dict.fromkeys(env.agents, ZERO))[3].values()):
                env.reset()
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(50, max_history_mb=0.5) - peak(17, record_dir=None) < 500_000
