import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv

import nanguard_env as ng

from ..adapters.test_vector import MODES
from ..helpers import Scripted, bad, nanguard


def batch(script=None, mode=None, **settings):
    makers = [lambda: Scripted(**settings), lambda: Scripted(script, **settings)]
    return SyncVectorEnv(makers, **mode or {})


def test_a_healthy_native_batch_passes_and_is_told_of_restart():
    result = ng.check(gym.make_vec("CartPole-v1", 16), max_steps=500)
    assert (result.ok, result.deterministic, result.steps <= 500) == (True, False, True)
    assert result.notes[-1].endswith("a lasting fault needs restart=.")
    assert -0.3 < result.ranges["reward"].low <= result.ranges["reward"].high == 1


@pytest.mark.parametrize("mode", MODES, ids=str)
def test_a_fault_is_found_with_its_sub_env(mode):
    result = ng.check(lambda: batch({7: bad()}, mode), max_steps=200)
    (finding,) = result.findings
    assert (finding.fault.sub_env, finding.fault.step) == (1, 7)
    assert "self.script[7]['observation'][1] held it" in finding.origin.explanation
    assert ng.load(finding.incident).index == (1,)


def test_an_exception_is_a_finding():
    result = ng.check(lambda: batch({3: {"raises": KeyError("solver")}}), max_steps=100)
    assert [finding.fault.kind for finding in result.findings] == ["exception"]


def test_each_rows_mask_is_obeyed():
    script = {t: {"info": {"action_mask": np.int8([0, 0, 1])}} for t in range(11)}
    envs = batch(script, action_space=Discrete(3))
    assert ng.check(envs, max_steps=200).ok
    assert [set(env.received) for env in envs.envs] == [{0, 1, 2}, {2}]


def test_nested_actions():
    envs = batch(action_space=Dict(move=Box(2, 4, (1,)), pick=Discrete(2)))
    assert ng.check(envs, max_steps=200).ok
    assert {2, 4} <= {action["move"].item() for action in envs.envs[0].received}


def test_guarded_sub_envs_are_refused_since_they_would_hide_their_faults():
    with pytest.raises(ng.NanGuardError, match="sub-envs are guarded"):
        ng.check(SyncVectorEnv([lambda: ng.guard(Scripted({1: bad()}))]))


@pytest.mark.slow
def test_the_command_takes_a_batch():
    result = nanguard("check", "tests.check.test_batches:batch", "--max-steps", 100)
    assert (result.returncode, "all 2 sub-envs" in result.stdout) == (0, True), result.stderr
