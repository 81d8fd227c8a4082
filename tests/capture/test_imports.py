from ..helpers import python

SCRIPT = """
import sys, gymnasium
env, before = gymnasium.make("Pendulum-v1"), set(sys.modules)
import nanguard_env as ng
env = ng.guard(env)
env.reset()
env.step(env.action_space.sample())
print(*set(sys.modules) - before)
ng.replay, ng.check
print(*set(sys.modules) - before)
"""


def test_a_healthy_run_loads_nothing_that_only_a_fault_needs_and_replay_loads_no_debugger():
    guarding, replaying = (set(line.split()) for line in python("-c", SCRIPT).stdout.splitlines())
    ours = {f"nanguard_env.{name}" for name in ("replay", "check", "cli", "origin.python")}
    assert "nanguard_env.capture" in guarding
    assert not guarding & {*ours, "argparse", "pdb", "platformdirs"}
    assert "nanguard_env.replay.locate" in replaying and "pdb" not in replaying
