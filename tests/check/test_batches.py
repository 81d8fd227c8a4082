import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import SyncVectorEnv

import nanguard_env as ng

from ..adapters.test_vector import MODES
from ..helpers import Scripted, bad, nanguard
from ..origin.test_live import Rows


def batch(script=None, mode=None, **settings):
    makers = [lambda: Scripted(**settings), lambda: Scripted(script, **settings)]
    return SyncVectorEnv(makers, **mode or {})


def test_a_healthy_batch_of_an_unknown_kind_passes_and_is_told_of_restart():
    result = ng.check(gym.vector.VectorWrapper(gym.make_vec("CartPole-v1", 16)), max_steps=500)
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


def test_a_numpy_batch_gets_its_line_in_the_finding_and_the_incident():
    (finding,) = ng.check(lambda: Rows("reward"), max_steps=300).findings
    assert finding.origin.operation == "np.sqrt(depth)"
    assert ng.load(finding.incident).origin.line == finding.origin.line


def test_a_nan_that_only_decides_an_ending_in_a_numpy_batch():
    class Flipping(Rows):
        def step(self, actions):
            cosine = np.where(actions[:, 0] > 0.9, -1.0000002, 1.0)
            angle = np.arccos(cosine)
            return self.finish(np.ones(4), angle > 1.2)

        def finish(self, rewards, fell):
            return np.zeros((4, 2), np.float32), rewards, fell, np.zeros(4, bool), {}

    (finding,) = ng.check(lambda: Flipping(""), max_steps=100).findings
    assert (finding.fault.kind, "np.arccos" in finding.origin.source) == ("unseen_nan", True)
