"""The script cannot tell the command from `python`, and the run ends with one summary."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from nanguard_env.cli.main import main
from nanguard_env.flags import OF_THE_LEARNER, SWITCHES, WITH_VALUE
from nanguard_env.options import CHECK_OPTIONS, RECORD_OPTIONS

from ..helpers import files, nanguard, python
from ..isolation import ROOT

posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no such signals")

LOOKING = """
import json, sys, helper
seen = [__name__, __file__, sys.argv, sys.path, sys.stdin.read(), sys.executable]
print(json.dumps(seen))
sys.exit(7)
"""
TANK = """
import multiprocessing, os, sys
import gymnasium as gym, numpy as np

class Tank(gym.Env):
    observation_space, action_space = gym.spaces.Box(-9, 9, (1,)), gym.spaces.Discrete(2)

    def __init__(self, period=7):
        self.period = period

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.ones(1, np.float32), {}

    def step(self, action):
        self.t += 1
        level = np.sqrt(1.0 - 2.0 * (self.t % self.period == 0))
        return np.float32([level]), 0.0, False, False, {}

def play(env, action=0):
    env.reset()
    print(all(np.isfinite(env.step(action)[0]).all() for _ in range(30)), flush=True)
"""
LINE = 1 + next(at for at, line in enumerate(TANK.splitlines()) if "np.sqrt" in line)


def write(path, source):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(textwrap.dedent(source))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (["work/train.py"], ["work/train.py"]),
        (
            ["--fault-reward", "-1e3", "--no-trace", "--record-dir=-m", "-m", "train"],
            ["-m", "train"],
        ),
        (["--", sys.executable, "work/train.py"], ["work/train.py"]),
    ],
)
def test_the_script_sees_what_python_would_show_it(ours, theirs):
    for folder in (".", "work"):
        write(f"{folder}/train.py", LOOKING)
        write(f"{folder}/helper.py", "")
    more = ["--json", "--", "-m", "two words", "--help", "--on-fault"]
    guarded, bare = nanguard("run", *ours, *more, input="in"), python(*theirs, *more, input="in")
    assert (guarded.returncode, json.loads(guarded.stdout)) == (7, json.loads(bare.stdout))
    assert "found no env and no learner, so nothing was guarded" in guarded.stderr


def test_an_existing_sitecustomize_runs_and_is_the_one_that_is_imported(monkeypatch):
    write("own/sitecustomize.py", "import sys; sys.runs = getattr(sys, 'runs', 0) + 1")
    write("train.py", "import sys; print(sys.runs, sys.modules['sitecustomize'].__file__)")
    monkeypatch.setenv("PYTHONPATH", str(Path("own").absolute()), prepend=os.pathsep)
    assert nanguard("run", "train.py").stdout == python("train.py").stdout != ""


def test_a_script_with_no_env_loads_no_library():
    write("train.py", "import sys; print({'numpy', 'gymnasium', 'torch'} & {*sys.modules})")
    result = python("-X", "importtime", "-m", "nanguard_env", "run", "--max-skips", 3, "train.py")
    assert result.stdout == "set()\n" and "numpy" not in result.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give it a script"),
        (["--", "no-such-command"], "there is no command no-such-command"),
        (["--on-fault", "rise", "train.py"], "on_fault must be 'recover' or 'raise'"),
        (["--fill", "0", "train.py"], "fill must map each field"),
        (["--max-log-std", "big", "train.py"], "max_log_std must be a finite number"),
        (["--recover-from", "Nope", "train.py"], "'Nope' is neither"),
    ],
)
def test_bad_usage_is_refused_before_the_script_starts(words, message, capsys):
    assert main(["run", *words]) == 2
    assert message in capsys.readouterr().err


def test_it_takes_each_option_that_changes_no_space():
    assert {*WITH_VALUE, *SWITCHES} == {*CHECK_OPTIONS, *RECORD_OPTIONS, *OF_THE_LEARNER}


def test_all_processes_give_one_warning_and_one_summary_although_none_ends_well():
    ending = """
if __name__ == "__main__":
    os.mkdir("elsewhere"), os.chdir("elsewhere")
    play(envs := gym.vector.AsyncVectorEnv([Tank] * 2, context="spawn"), [0, 0])
    play(Tank())
    for worker in envs.processes:
        worker.kill()
    os._exit(3)
"""
    write("train.py", TANK + ending)
    result = nanguard("run", "--record-dir", "kept", "train.py")
    assert (result.returncode, result.stdout) == (3, "True\nTrue\n")
    assert result.stderr.count("NanGuardWarning") == 2  # the fault, and then its origin
    (_, summary) = result.stderr.split("nanguard_env summary")
    assert summary.startswith(": env faults: 12 (nan); steps bridged: 12. Incidents written: 12.")
    assert "`nanguard list kept`" in summary and "Guarded envs: Tank (3)." in summary
    assert re.search(rf"Origin of nan in observation of Tank: \S*train.py:{LINE} ", summary)
    assert len(files("kept")) == 12


def test_a_run_that_is_asked_to_stop_leaves_an_incident_that_replays_and_proves_the_fix():
    main_part = "\ndef main():\n    play(Tank(2 + 3))\n    return 0\n\nmain()\n"
    write("train.py", TANK + main_part)
    assert python("train.py").stdout == "False\n"
    result = nanguard("run", "--on-fault", "raise", "train.py")
    assert result.returncode == 1 and "as in --on-fault recover" in result.stderr
    assert "nanguard_env summary: env faults: 1 (nan)." in result.stderr
    assert f"train.py:{LINE}" in nanguard("replay", *files()).stdout
    write("train.py", TANK.replace("1.0 - 2.0 *", "1.0 - 0.5 *") + main_part)
    assert json.loads(nanguard("replay", "--json", *files()).stdout)["outcome"] == "fixed"


def test_the_example_dies_bare_and_is_given_its_line():
    example = ROOT / "examples/unedited.py"
    assert "action is NaN" in python(example).stderr
    result = nanguard("run", example)
    assert result.returncode == 0 and "tank.py:24  self.outflow = np.sqrt" in result.stderr


def test_a_job_that_outlives_the_command_is_guarded_and_sums_itself_up():
    wait = """
import json, time
while os.path.isdir(json.loads(os.environ["NANGUARD_RUN"])["folder"]):
    time.sleep(0.01)
"""
    write("job.py", TANK + wait + "play(Tank())")
    write("train.py", "import subprocess, sys; subprocess.Popen([sys.executable, 'job.py'])")
    result = nanguard("run", "train.py")
    assert result.stdout == "True\n" and "env faults: 4 " in result.stderr


def test_a_python_that_the_package_cannot_work_in_runs_as_it_would_and_is_named():
    write("train.py", TANK + "sys.modules['pkgutil'] = None\nplay(Tank())")
    result = nanguard("run", "train.py")
    assert result.stdout == "False\n" and "nanguard_env does not load there" in result.stderr


def test_a_run_within_a_run_guards_once():
    write("train.py", TANK + "play(Tank())")
    result = nanguard("run", "-m", "nanguard_env", "run", "train.py")
    assert result.stdout == "True\n" and result.stderr.count("env faults: 4 ") == 1


WAITING = """
import signal, sys, time
heard = []
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
for number in sys.argv[1:]:
    signal.signal(int(number), lambda *_: heard.append(1))
print("ready", flush=True)
while not heard:
    time.sleep(0.01)
time.sleep(0.5)
sys.exit(10 + len(heard))
"""


def waiting(*handled):
    write("train.py", WAITING)
    command = [sys.executable, "-m", "nanguard_env", "run", "train.py", *map(str, handled)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, **pipes, start_new_session=True)
    assert process.stdout.readline() == "ready\n"
    return process


@posix
@pytest.mark.parametrize("send", ["kill", "killpg"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGUSR1"])
def test_the_script_gets_a_signal_once(name, send):
    process = waiting(number := int(getattr(signal, name)))
    getattr(os, send)(process.pid, number)
    assert "nanguard_env summary" in process.communicate(timeout=60)[1]
    assert process.returncode == 11


@posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_a_signal_that_ends_the_script_ends_the_command_and_leaves_no_process(name):
    process = waiting()
    process.send_signal(number := getattr(signal, name))
    _, said = process.communicate(timeout=60)  # which waits for all that hold its pipes
    assert process.returncode == -number
    assert ("nanguard_env summary" in said) == (name != "SIGKILL")
