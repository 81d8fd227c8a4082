"""Replay and check, run as commands on scripts as people write them."""

import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ... import helpers
from ...helpers import files
from ..in_process import nanguard, python
from ..tiers import slow_except

ENV = """
import gymnasium as gym, numpy as np, nanguard_env as ng

class Tank(gym.Env):
    observation_space = gym.spaces.Box(-99, 99, (1,))
    action_space = gym.spaces.Discrete(2)
    def __init__(self, volume, leak=1.0):
        self.start, self.rate = np.sum(volume), leak
    def reset(self, *, seed=None, options=None):
        self.left = self.start
        return [0.0], {}
    def step(self, action):
        self.left -= self.rate
        return [np.sqrt(self.left)], 0, False, self.left < 0, {}
"""
PLAY = """
def play(env):
    env.reset()
    while not env.step(0)[3]:
        pass
    print("trained")
"""
IMPORTS = "import gymnasium as gym, numpy as np, nanguard_env as ng\n"


def write(path, *parts):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(map(textwrap.dedent, parts)), encoding="utf-8")


def everything():
    paths = (path for path in Path().rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


def run_as_printed(output):
    command = re.search(r"Next: (nanguard replay .*)", output)[1]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"capture_output": True, "encoding": "utf-8", "env": {**os.environ, "PATH": path}}
    return subprocess.run(command, shell=True, **options)


def run_here(output):
    return nanguard(*shlex.split(re.search(r"nanguard (replay .*)", output)[1]))


def train_and_replay(*arguments, in_processes=False):
    train, replay = (helpers.python, run_as_printed) if in_processes else (python, run_here)
    trained = train(*arguments)
    assert "trained" in trained.stdout, trained.stderr
    before, result = everything(), replay(trained.stderr)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "return [np.sqrt(self.left)]" in result.stdout
    assert "trained" not in result.stdout
    assert everything() == before


TRAINING = {
    "keyword": "if __name__ == '__main__':\n    play(ng.guard(Tank(volume=3, leak=0.5)))",
    "no main test": "env = Tank(3)\nenv = ng.guard(gym.wrappers.TimeLimit(env, 99))\nplay(env)",
    "computed": "def main():\n    play(ng.guard(Tank(float(len('abc')))))\nmain()",
    "arithmetic": "def main(size=2):\n    play(ng.guard(Tank(size * 2 - 1)))\nmain()",
    "computed and kept": """
        class Keeping(Tank):
            def __init__(self, volume):
                super().__init__(volume)
                self.volume = volume
        def main():
            play(ng.guard(Keeping(float(len('abc')))))
        main()
    """,
    "config": "CONFIG = {'volume': [1, 2]}\nplay(ng.guard(Tank(**CONFIG)))",
    "data frame": "import pandas as pd\nDATA = pd.Series([1.0, 2.0])\nplay(ng.guard(Tank(DATA)))",
    "factory": "def make_env():\n    return Tank(int('3'))\nplay(ng.guard(make_env()))",
    "registered": "gym.register('Tank-v0', Tank)\nplay(ng.guard(gym.make('Tank-v0', volume=3)))",
    "registered by name": """
        gym.register('Tank-v0', '__main__:Tank', kwargs={'volume': 3})
        play(ng.guard('Tank-v0'))
    """,
    "cleanrl": """
        import argparse
        gym.register('Tank-v0', lambda: Tank(3))
        def make_env(env_id, idx, gamma):
            def thunk():
                env = gym.wrappers.TransformReward(gym.make(env_id), lambda r: r * gamma)
                return ng.guard(env)
            return thunk
        if __name__ == '__main__':
            parser = argparse.ArgumentParser()
            parser.add_argument('--env-id', default='Tank-v0')
            args = parser.parse_args()
            play(make_env(args.env_id, 0, 0.99)())
    """,
    "config objects": """
        import argparse, dataclasses, enum
        class Size(enum.Enum):
            SMALL = 3
        @dataclasses.dataclass(frozen=True)
        class Config:
            size: Size
        class Configured(Tank):
            def __init__(self, config, args):
                super().__init__(config.size.value, args.leak)
        def main():
            config, args = Config(Size.SMALL), argparse.Namespace(leak=0.5, lock=open(__file__))
            play(ng.guard(Configured(config, args)))
        main()
    """,
    "large data": """
        DATA = np.zeros(300_000)
        def fill(data):
            data[0] = 3
        fill(DATA)
        env = ng.guard(Tank(DATA))
        DATA = None
        play(env)
    """,
    "lambda wrapper": """
        env = gym.wrappers.TransformReward(Tank(3), lambda reward: 2 * reward)
        env = ng.guard(env)
        play(env)
    """,
    "sweep": """
        class Swept(Tank):
            def __init__(self):
                super().__init__(VOLUME, CONFIG['leak'])
        CONFIG = {}
        for VOLUME in (3, 5):
            CONFIG['leak'] = 0.5
            play(ng.guard(Swept()))
    """,
    "set-up beside training": """
        import os
        class Trainer:
            def fit(self):
                play(ng.guard(Tank(3)))
        def main():
            os.environ['OMP_NUM_THREADS'] = '1'
            Trainer().fit()
        if __name__ == '__main__':
            main()
    """,
    "destructive": """
        import shutil, os
        shutil.rmtree('logs', ignore_errors=True)
        os.makedirs('logs')
        state = 'new'
        try:
            play(ng.guard(Tank(3)))
            state = 'learned'
            open('logs/progress.csv', 'w').write('1,2')
        finally:
            open('model.txt', 'w').write(state)
    """,
    "log in the factory": """
        def make_env():
            env = gym.wrappers.TransformReward(Tank(3), lambda r: r)
            env.log = open('monitor.csv', 'w')
            return ng.guard(env)
        env = make_env()
        play(env)
        print('an episode', file=env.get_wrapper_attr('log'))
    """,
}


IN_PROCESSES = ["registered by name", "destructive", "log in the factory"]


@pytest.mark.parametrize("name", slow_except(IN_PROCESSES, "destructive"))
def test_the_printed_command_works_in_a_shell(name):
    write("train.py", ENV, PLAY, TRAINING[name])
    train_and_replay("train.py", in_processes=True)


@pytest.mark.parametrize("name", [name for name in TRAINING if name != "log in the factory"])
def test_the_printed_command_names_the_line_and_changes_no_file(name):
    write("train.py", ENV, PLAY, TRAINING[name])
    train_and_replay("train.py")


@pytest.mark.slow
def test_a_script_in_a_subfolder_with_an_awkward_name():
    write("my runs/train (1).py", ENV, PLAY, TRAINING["cleanrl"])
    train_and_replay("my runs/train (1).py", in_processes=True)


@pytest.mark.slow
def test_a_script_that_moves_to_its_own_folder():
    moving = "import os\nos.chdir(os.path.dirname(__file__))\n"
    write("runs/train.py", moving, ENV, PLAY, TRAINING["keyword"])
    train_and_replay("runs/train.py", in_processes=True)


def test_a_trainer_from_another_module_is_not_run_for_a_global_that_it_fills():
    write("agent.py", PLAY)
    env = ENV.replace("self.left = self.start", "self.left = self.start + len(SCORES)")
    write(
        "train.py", "import agent\nSCORES = []", env, "SCORES.append(agent.play(ng.guard(Tank(3))))"
    )
    train_and_replay("train.py")


def test_an_edited_argument_is_pointed_to_the_variable_that_has_it():
    write("train.py", ENV, PLAY, "env = ng.guard(Tank(3))\nplay(env)")
    python("train.py")
    write("train.py", ENV, PLAY, "env = ng.guard(Tank(3, leak=0))\nplay(env)")
    assert "--env train.py:env" in " ".join(nanguard("replay", files()[0]).stdout.split())
    assert "Differed" in nanguard("replay", files()[0], "--env", "train.py:env").stdout


@pytest.mark.parametrize(
    ("line", "said"),
    [("raise SystemExit(0)", "env.py:4"), ("config['leak']", "--arg \"config={'leak': VALUE}")],
)
def test_check_does_not_pass_an_env_that_cannot_be_built(line, said):
    write("env.py", IMPORTS, f"class Tank(gym.Env):\n  def __init__(self, config):\n    {line}")
    result = nanguard("check", "env.py:Tank")
    assert (result.returncode, said in result.stderr) == (2, True)


def test_an_env_beside_a_script_in_a_subfolder():
    write("runs/tank.py", ENV)
    write("runs/train.py", "from tank import *", PLAY, TRAINING["keyword"])
    train_and_replay("runs/train.py")


@pytest.mark.slow
def test_a_script_inside_a_package():
    write("lab/__init__.py")
    write("lab/sizes.py", "VOLUME = 3")
    env = ENV.replace("np.sum(volume)", "VOLUME")
    write("lab/train.py", "from .sizes import VOLUME", env, PLAY, TRAINING["keyword"])
    train_and_replay("-m", "lab.train", in_processes=True)
    assert (
        "np.sqrt"
        in nanguard("check", "lab/train.py:Tank", "--arg", "volume=1", "--max-steps", 50).stdout
    )


def test_a_global_that_came_from_the_command_line():
    options = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument('--leak', type=float, required=True)
        args = parser.parse_args()
    """
    write("train.py", options, ENV.replace("self.rate\n", "args.leak\n"), PLAY, TRAINING["keyword"])
    train_and_replay("train.py", "--leak", "0.75")


def test_the_command_line_gives_and_replaces_arguments():
    write("train.py", ENV, PLAY, "play(ng.guard(Tank(sum([1, 2]))))")
    python("train.py")
    (path,) = files()
    missing = nanguard("replay", path)
    assert (missing.returncode, "--arg volume=VALUE" in " ".join(missing.stdout.split())) == (
        1,
        True,
    )
    assert nanguard("replay", path, "--arg", "volume=3").returncode == 0
    assert "Differed" in nanguard("replay", path, "--arg", "volume=3", "--arg", "leak=.1").stdout
    assert "takes no argument 'size'" in nanguard("replay", path, "--arg", "size=3").stderr


@pytest.mark.parametrize(
    ("old", "new", "outcome"),
    [
        ("np.sqrt(self.left)", "np.sqrt(max(self.left, 0))", "fixed"),
        ("class Tank", "# A comment.\nUNUSED = 1\nclass Tank", "reproduced"),
    ],
)
def test_an_edit_of_the_script_is_replayed(old, new, outcome):
    write("train.py", ENV, PLAY, TRAINING["keyword"])
    python("train.py")
    write("train.py", ENV.replace(old, new), PLAY, TRAINING["keyword"])
    assert json.loads(nanguard("replay", files()[0], "--json").stdout)["outcome"] == outcome


def test_what_depends_on_training_is_refused_with_its_line():
    script = """
        class Model:
            def learn(self):
                open('model.txt', 'w').close()
        VOLUME = Model().learn()
        def make_env():
            return Tank(VOLUME)
    """
    write("train.py", ENV, script)
    result = nanguard("check", "train.py:make_env")
    assert (result.returncode, "VOLUME = Model().learn()" in result.stderr) == (2, True)
    assert not Path("model.txt").exists()


@pytest.mark.parametrize(
    "line", ["shutil.rmtree('logs')", "os.remove('logs/a')", "os.replace('logs/a', 'logs/b')"]
)
def test_a_factory_that_would_delete_is_stopped(line):
    write("logs/a", "kept")
    write("env.py", ENV, f"import os, shutil\ndef make_env():\n    {line}\n    return Tank(3)")
    before, result = everything(), nanguard("check", "env.py:make_env")
    assert (result.returncode, line in result.stderr) == (2, True)
    assert everything() == before


def test_in_a_notebook_the_python_call_is_printed_and_works():
    cell = textwrap.dedent(ENV + PLAY) + "play(ng.guard(Tank(3)))"
    notebook = f"""
        import linecache, re, warnings
        cell = {cell!r}
        linecache.cache['<cell>'] = len(cell), None, cell.splitlines(True), '<cell>'
        with warnings.catch_warnings(record=True) as said:
            exec(compile(cell, '<cell>', 'exec'))
        line = re.search('Next: (.*)', str(said[-1].message))[1]
        first, _, call = line.partition('; ')
        exec(first)
        print(call, eval(call).origin.operation)
    """
    result = helpers.python("-c", textwrap.dedent(notebook))
    assert re.search(r"ng.replay\(.*env=Tank\) np.sqrt", result.stdout), result.stderr


def test_a_credential_stays_out_of_the_file():
    env = ENV.replace("leak=1.0):", "leak=1.0, api_key=''):\n        self.api_key = api_key")
    write("train.py", env, PLAY, "play(ng.guard(Tank(3, api_key='hunter' + '2')))")
    python("train.py", "--token", "hunter2")
    assert b"hunter2" not in files()[0].read_bytes()


def test_a_folder_is_grouped_by_origin():
    other = """
        class Other(Tank):
            def step(self, action):
                return [np.log(np.float64(-1))], 0, False, True, {}
        for volume in (2, 3, 4):
            play(ng.guard(Tank(volume)))
        play(ng.guard(Other(1)))
    """
    write("train.py", ENV, PLAY, other)
    python("train.py")
    result = nanguard("replay", "nanguard_incidents", "--json")
    groups = [
        (g["origin"]["operation"], len(g["incidents"])) for g in json.loads(result.stdout)["groups"]
    ]
    assert groups == [("np.sqrt(self.left)", 3), ("np.log(np.float64(-1))", 1)]
    assert result.returncode == 0
    assert "3 of 4 incidents" in nanguard("replay", "nanguard_incidents").stdout


def test_check_says_which_arguments_to_give_and_its_command_works():
    write("env.py", ENV)
    missing = nanguard("check", "env.py:Tank")
    assert (missing.returncode, "--arg volume=VALUE" in missing.stderr) == (2, True)
    found = nanguard("check", "env.py:Tank", "--arg", "volume=[1, 2]", "--max-steps", 50)
    assert found.returncode == 1
    assert run_here(found.stdout).returncode == 0


def test_an_argument_that_the_file_lacks_is_not_said_to_be_recorded():
    env = """
        class Usual(Tank):
            def __init__(self, amount=3, unit="l"):
                super().__init__(amount)
        def main(size=-3):
            play(ng.guard(Usual(abs(size), "l")))
        main()
    """
    write("train.py", ENV, PLAY, env)
    said = " ".join(run_here(python("train.py").stderr).stdout.split())
    assert "The env got the recorded unit." in said
