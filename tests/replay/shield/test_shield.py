"""Replay and check run the user's code, and change nothing of the user's."""

import builtins
import contextlib
import csv
import functools
import gc
import inspect
import logging
import os
import socket
import sqlite3
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import h5py
import numpy as np
import pytest

import nanguard_env as ng
from nanguard_env.incidents import private_file
from nanguard_env.replay.shield import landlock, shielded
from nanguard_env.replay.shield.stand_ins import STAND_INS
from nanguard_env.replay.shield.writers import WRITERS

from ...helpers import episode, files, nanguard, python
from ..tiers import slow_except
from . import acting_envs
from .acting_envs import ACTS, CONNECTING, REDIRECTED, STOPPED, Acting

ENV = "tests.replay.shield.acting_envs:Acting"
WITH_LANDLOCK = "with Landlock, if there is any"
WITHOUT_LANDLOCK = """
import sys
from nanguard_env.cli.main import main
from nanguard_env.replay.shield import landlock
landlock.version = lambda: 0
sys.exit(main())
"""


@pytest.fixture(params=slow_except([WITH_LANDLOCK, "without Landlock"], WITH_LANDLOCK))
def command(request):
    if request.param == "without Landlock":
        return lambda *arguments: python("-c", WITHOUT_LANDLOCK, *arguments)
    return nanguard


def world():
    return {p: p.is_file() and p.read_bytes() for p in Path("run").rglob("*")}


def after_a_run(acts):
    """The incident of a run that has done these acts. To do them again would leave other files."""
    Path("run").mkdir(exist_ok=True)
    Path("run/mark").write_text("1")
    episode(ng.guard(Acting(list(acts), "run")))
    Path("run/mark").write_text("2")
    acting_envs.done.clear()
    return files()[0], world()


def assert_it_would_have_changed(before, acts):
    assert world() == before
    for name in acts:
        before = world()
        Acting([name], "run")
        assert world() != before, name


@pytest.mark.parametrize("name", REDIRECTED)
def test_the_functions_send_what_the_env_writes_to_a_scratch_folder(name):
    incident, before = after_a_run([name])
    assert ng.replay(incident, locate=False).reproduced and name in acting_envs.done
    assert_it_would_have_changed(before, [name])


@pytest.mark.slow
def test_so_does_the_command_replay(command):
    incident, before = after_a_run(REDIRECTED)
    done = command("replay", incident)
    assert done.returncode == 0 and "np.sqrt" in done.stdout, done.stderr
    assert all(f"doing {name}" in done.stdout for name in REDIRECTED)
    assert_it_would_have_changed(before, REDIRECTED)


@pytest.mark.slow
def test_so_does_the_command_check_which_still_records(command):
    _, before = after_a_run(REDIRECTED)
    arguments = "--arg", f"acts={list(REDIRECTED)}", "--arg", "folder=run", "--record-dir", "found"
    done = command("check", ENV, "--max-steps", 50, *arguments)
    assert done.returncode == 1 and "np.sqrt" in done.stdout, done.stderr
    assert world() == before and ng.load(files("found")[0]).kind == "nan"


@pytest.mark.parametrize("name", slow_except(STOPPED, "system", "remove", "attach"))
def test_the_functions_stop_before_any_other_change_and_name_the_line(name):
    incident, before = after_a_run([name])
    with pytest.raises(ng.NanGuardError, match=r"acting_envs.py:\d+ would .* --allow-outside"):
        ng.replay(incident)
    with pytest.raises(ng.NanGuardError, match="allow_outside=True"):
        ng.check(lambda: Acting([name], "run"), max_steps=50)
    assert world() == before
    assert ng.replay(incident, locate=False, allow_outside=True).reproduced
    assert world() != before


@pytest.mark.parametrize("name", slow_except(["subprocess", "multiprocessing", "rmtree"], "rmtree"))
def test_so_do_the_commands(command, name):
    incident, before = after_a_run([name])
    done = command("replay", incident)
    assert done.returncode == 2 and "--allow-outside" in done.stderr
    assert "acting_envs.py:" in done.stderr and world() == before


@pytest.mark.parametrize("name", CONNECTING)
def test_nothing_reaches_a_server(name):
    incident, _ = after_a_run([])
    kind = socket.SOCK_DGRAM if name == "udp" else socket.SOCK_STREAM
    with socket.socket(type=kind) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        Path("run/port").write_text(str(server.getsockname()[1]))
        receive = (lambda: server.recv(9)) if name == "udp" else server.accept
        if name != "udp":
            server.listen()
        with pytest.raises(ng.NanGuardError, match=r"would connect to \('127.0.0.1'"):
            ng.replay(incident, lambda: Acting([name], "run"))
        with pytest.raises(BlockingIOError):
            receive()
        if name != "http":  # nobody would answer it
            ng.replay(incident, lambda: Acting([name], "run"), locate=False, allow_outside=True)
            server.settimeout(5)
            assert receive()


def test_an_env_that_is_connected_already_sends_nothing():
    class Trading(Acting):
        def step(self, action):
            link.sendall(b"buy")
            return super().step(action)

    with socket.create_server(("127.0.0.1", 0)) as server:
        link, (broker, _) = socket.create_connection(server.getsockname()), server.accept()
        with link, broker:
            with pytest.raises(ng.NanGuardError, match=r"link.sendall.*--allow-outside"):
                ng.check(Trading(), max_steps=50)
            link.sendall(b"own")
            assert broker.recv(99) == b"own"


@pytest.mark.slow
def test_the_commands_hold_until_their_process_exits(command):
    incident, _ = after_a_run([])
    acts = "acts=['atexit', 'late_thread']"
    assert command("replay", incident, "--arg", acts).returncode == 0
    assert not list(Path("run").glob("*t*"))
    assert command("replay", incident, "--arg", acts, "--allow-outside").returncode == 0
    assert sorted(path.name for path in Path("run").glob("*t*")) == ["atexit", "late_thread"]


@pytest.mark.skipif(landlock.version() < 2, reason="this system has no Landlock")
def test_landlock_stops_compiled_code_that_is_in_no_table():
    incident, before = after_a_run(["from_c"])
    done = nanguard("replay", incident)
    assert "--allow-outside" in done.stdout + done.stderr and world() == before
    python("-c", WITHOUT_LANDLOCK, "replay", incident)
    assert world() != before


def test_the_functions_leave_nothing_behind(monkeypatch, tmp_path_factory):
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path_factory.mktemp("temp")))
    incident, _ = after_a_run([])

    def in_use():
        functions = builtins.open, os.remove, sqlite3.connect, threading.Thread.start
        return *functions, ACTS["remove"].__globals__["remove"], list(sys.meta_path)

    before = in_use()
    ng.replay(incident, lambda: Acting(REDIRECTED, "run"), locate=False)
    with pytest.raises(ng.NanGuardError):
        ng.replay(incident, lambda: Acting(STOPPED, "run"))
    assert in_use() == before and not list(temporary.iterdir())
    Acting(["subprocess", "open"], "run")
    assert Path("run/subprocess").read_text() == Path("run/open").read_text() == "2.0"


def patched_names():
    """What each name in the shield's tables now stands for, in the modules that are loaded."""
    found = {}
    for module, names in (WRITERS | STAND_INS).items():
        for name in names if module in sys.modules else ():
            *holder, attribute = name.split(".")
            owner = getattr(sys.modules[module], holder[0], 0) if holder else sys.modules[module]
            if hasattr(owner, attribute):
                found[module, name] = inspect.getattr_static(owner, attribute)
    return found


def test_every_patch_is_undone_when_its_last_user_ends():
    def within_another_shield():
        with shielded():
            return patched_names()

    before = patched_names()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with shielded():
            during = pool.submit(within_another_shield).result()
            assert patched_names() == during
    assert all(during[key] is not before[key] for key in before)
    assert patched_names() == before and ("sqlite3", "connect") in before


def assert_it_is_patched_on_import_and_put_back(name):
    library = name.partition(".")[0]
    script = f"""if True:
        import sys
        from nanguard_env.replay.shield import shielded
        assert "{library}" not in sys.modules
        with shielded():
            import {library}
            within = [{name}]
        assert {name} is within[0].__wrapped__
    """
    done = python("-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_so_is_one_of_a_library_that_the_env_is_the_first_to_import():
    assert_it_is_patched_on_import_and_put_back("sqlite3.connect")


@pytest.mark.slow
def test_a_handler_for_the_exit_does_not_outlive_a_function():
    incident, _ = after_a_run([])
    script = f"""if True:
        import nanguard_env as ng
        from tests.replay.shield.acting_envs import Acting
        assert ng.replay({str(incident)!r}, lambda: Acting(["atexit"], "run")).reproduced
    """
    assert python("-c", script).returncode == 0 and not Path("run/atexit").exists()


def test_the_callers_other_threads_write_as_before():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()

        class Waiting(Acting):
            def close(self):
                pool.submit(Path("log").write_text, "the caller's").result()

        ng.check(Waiting, max_steps=50)
    assert Path("log").read_text() == "the caller's"


@pytest.mark.slow
def test_an_import_does_not_train_again(command):
    Path("project.py").write_text("""
import os
import nanguard_env as ng
from tests.replay.shield.acting_envs import Acting
from tests.helpers import episode
class Mine(Acting): pass
episode(ng.guard(Mine()))
open(f"checkpoint-{os.getpid()}", "w").close()
""")
    python("-c", "import project")
    done = command("replay", files()[0])
    assert "project.py:7 would step a guarded env" in done.stderr, done
    assert len(files()) == len(list(Path().glob("checkpoint-*"))) == 1


def test_a_first_import_is_not_stopped_and_leaves_no_bytecode(monkeypatch):
    Path("run").mkdir()
    Path("run/never_imported.py").write_text("from tests.helpers import Scripted")
    monkeypatch.syspath_prepend("run")
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "pycache_prefix", None)
    before = world()
    assert ng.check(lambda: __import__("never_imported").Scripted(), max_steps=50).ok
    assert world() == before and not sys.dont_write_bytecode


@pytest.mark.slow
def test_a_library_may_start_a_process_as_it_is_imported(command, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)  # so that glfw asks a child for its version
    assert command("check", "HalfCheetah-v5", "--max-steps", 100).returncode == 0


@pytest.mark.parametrize("context", slow_except(["spawn", None], None))
def test_the_workers_of_a_vector_env_run_and_are_shielded(context):
    _, before = after_a_run(["open"])

    def make():
        return gym.vector.AsyncVectorEnv([lambda: Acting(["open"], "run")] * 2, context=context)

    assert ng.check(make, max_steps=50).findings[0].fault.kind == "nan"
    assert world() == before


class Logging(Acting):
    """Its open transaction would lock any other env out."""

    def __init__(self):
        self.database = sqlite3.connect("steps.db", timeout=0)
        self.database.execute("create table if not exists steps (action)")

    def step(self, action):
        self.database.execute("insert into steps values (?)", [float(action[0])])
        return super().step(action)


class Exclusive(Acting):
    is_taken = threading.Lock()

    def __init__(self):
        assert self.is_taken.acquire(blocking=False), "another env is open"

    def close(self):
        self.is_taken.release()


@pytest.mark.parametrize("kind", [Logging, Exclusive])
def test_only_one_env_is_open_at_a_time(kind):
    (finding,) = ng.check(kind, max_steps=200).findings
    assert "np.sqrt" in finding.origin.source and not Path("steps.db").exists()
    assert "np.sqrt" in ng.replay(finding.incident).origin.source


LOG = None


@functools.cache
def database():
    connection = sqlite3.connect("run/steps.db")
    connection.execute("create table if not exists steps (t)")
    return connection


class Keeping(Acting):
    """Opens its logs at its first step, and keeps them in an attribute, a global and a cache."""

    rows = None

    def step(self, action):
        global LOG
        LOG = LOG or open("run/global.txt", "a", buffering=1)  # noqa: SIM115
        self.rows = self.rows or csv.writer(open("run/rows.csv", "a", buffering=1))  # noqa: SIM115
        print(self.t, file=LOG)
        self.rows.writerow([self.t])
        with database():
            database().execute("insert into steps values (?)", [self.t])
        return super().step(action)


@pytest.mark.parametrize("has_run", [True, False])
@pytest.mark.parametrize("is_named_by_class", [True, False])
def test_logs_that_are_kept_open_get_the_runs_steps_and_no_others(has_run, is_named_by_class):
    Path("run").mkdir()
    database.cache_clear()
    globals()["LOG"], env = None, Keeping()
    if has_run:
        episode(env)
    before = world()
    assert not ng.check(Keeping if is_named_by_class else env, max_steps=50).ok
    assert world() == before
    episode(env)
    steps = [0, 1, 2, 3, 4] * (1 + has_run)
    assert np.loadtxt("run/global.txt").tolist() == np.loadtxt("run/rows.csv").tolist() == steps
    assert [t for (t,) in sqlite3.connect("run/steps.db").execute("select t from steps")] == steps


def test_a_connection_in_a_global_keeps_its_own_unfinished_rows_and_gets_no_others(monkeypatch):
    class Committing(Acting):
        def close(self):
            LOG.execute("insert into steps values (2)")
            LOG.commit()

    monkeypatch.setitem(globals(), "LOG", sqlite3.connect("steps.db"))
    LOG.execute("create table steps (t)")
    LOG.execute("insert into steps values (1)")
    ng.check(Committing, max_steps=50)
    LOG.commit()
    assert sqlite3.connect("steps.db").execute("select t from steps").fetchall() == [(1,)]


def test_an_hdf5_file_that_is_open_already_stops_the_call():
    env = Acting()
    with h5py.File("log", "w") as env.log, pytest.raises(ng.NanGuardError, match="had open before"):
        ng.check(env, max_steps=50)


def test_a_log_that_was_set_up_before_gets_nothing():
    class Talking(Acting):
        def close(self):
            logger.warning("the env's")

    logger = logging.Logger("run")
    logger.addHandler(logging.FileHandler("run.log"))
    ng.check(Talking, max_steps=50)
    logger.warning("the caller's")
    assert Path("run.log").read_text() == "the caller's\n"


class Saving(Acting):
    def close(self):
        threading.Timer(0.1, Path("run/mark").write_text, ["late"]).start()


class Finalized(Acting):
    def step(self, action):
        os.system("exit")

    def __del__(self):
        Path("run/mark").write_text("late")


@pytest.mark.parametrize("kind", [Saving, Finalized])
def test_an_envs_last_acts_are_shielded_too(kind):
    _, before = after_a_run([])
    with contextlib.suppress(ng.NanGuardError):
        ng.check(kind, max_steps=50)
    gc.collect()
    for timer in (one for one in threading.enumerate() if type(one) is threading.Timer):
        timer.join(0.5)
    assert world() == before


def test_the_env_reads_the_users_files_and_its_own_changes_to_them():
    class Counting(Acting):
        def __init__(self):
            with open("count", "a") as file:
                file.write("+")
            seen.append((Path("count").read_text(), np.load("table.npy").tolist()))

    seen = []
    Path("count").write_text("old")
    np.save("table.npy", [1, 2])
    ng.check(Counting, max_steps=50)
    assert seen[0] == ("old+", [1, 2]) and Path("count").read_text() == "old"


@pytest.mark.slow
def test_an_incident_from_elsewhere_imports_nothing_from_other_folders(monkeypatch):
    Path("there").mkdir()
    Path("there/project.py").write_text(
        "print('it ran')\nfrom tests.replay.shield.acting_envs import Acting\n"
        "class Mine(Acting): pass"
    )
    Path("here").mkdir()
    monkeypatch.chdir("here")
    Path("train.py").write_text(
        "import sys; sys.path.append('../there')\n"
        "import nanguard_env, project, tests.helpers\n"
        "tests.helpers.episode(nanguard_env.guard(project.Mine()))"
    )
    python("train.py")
    assert nanguard("replay", files()[0]).returncode == 0
    private_file(files()[0]).unlink()  # as on another machine
    refused = nanguard("replay", files()[0])
    assert "--allow-outside" in refused.stdout and "it ran" not in refused.stdout
    assert nanguard("replay", files()[0], "--allow-outside").returncode == 0
    assert nanguard("replay", files()[0].resolve(), cwd="../there").returncode == 0
