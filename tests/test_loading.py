"""Each part of the package is loaded when it is first used."""

import pickle

import cloudpickle
import pytest

import nanguard_env as ng

from .helpers import python


def loaded_by(code):
    result = python("-c", f"import sys\n{code}\nprint(*sys.modules)")
    assert result.returncode == 0, result.stderr
    return set(result.stdout.splitlines()[-1].split())


def test_a_guarded_run_with_a_fault_loads_nothing_of_replay_check_or_the_command():
    loaded = loaded_by(
        "import gymnasium as gym, nanguard_env as ng\n"
        "env = ng.guard(gym.wrappers.TransformReward(gym.make('CartPole-v1'), lambda _: 1e99))\n"
        "env.reset(); env.step(0); assert ng.stats(env)['incidents'] == 1"
    )
    unwanted = ["replay", "check", "cli", "origin.python", "batch.guard"]
    assert loaded & {"pdb", "rich", *(f"nanguard_env.{name}" for name in unwanted)} == set()
    assert "nanguard_env.core.single" in loaded


def test_a_healthy_run_loads_nothing_that_only_a_fault_needs():
    loaded = loaded_by("import nanguard_env as ng; env = ng.guard('CartPole-v1'); env.reset()")
    assert "nanguard_env.capture" in loaded and "platformdirs" not in loaded


def test_replay_loads_no_debugger():
    loaded = loaded_by("from nanguard_env import check, replay")
    assert "nanguard_env.replay.locate" in loaded and "pdb" not in loaded


def test_the_command_reads_its_arguments_without_gymnasium():
    loaded = loaded_by("from nanguard_env.cli.arguments import parser; parser().print_help()")
    assert loaded & {"gymnasium", "numpy", "rich"} == set()


def test_the_folders_check_and_replay_do_not_hide_the_functions():
    loaded_by(
        "import inspect, nanguard_env.check.run\n"
        "from nanguard_env import check, replay\n"
        "assert inspect.isfunction(check) and inspect.isfunction(replay)"
    )


def test_the_package_lists_its_names_and_refuses_others():
    assert set(ng.__all__) <= set(dir(ng))
    with pytest.raises(AttributeError, match="gaurd"):
        ng.gaurd  # noqa: B018


def test_a_function_that_names_the_package_can_go_to_a_worker():
    assert pickle.loads(cloudpickle.dumps(lambda: ng))() is ng
