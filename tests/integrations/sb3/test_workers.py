import functools
import warnings

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import A2C
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback

from ...adapters.test_vector import guarded
from ...helpers import FREE, UNIT, ZERO, bad, said
from ...origin.test_live import Root
from ...replay.shield.acting_envs import Acting
from ...replay.shield.test_shield import after_a_run, world


class Forgiving(gym.Wrapper):
    """Handles the guard's first error, and no other."""

    forgiven = False

    def step(self, action):
        try:
            return self.env.step(action)
        except ng.NanGuardError:
            if self.forgiven:
                raise
            self.forgiven = True
            return np.float32([-1, -1, -1]), 0.0, False, False, {}


def forgiving():
    return Forgiving(guarded({2: bad(), 5: {"reward": np.inf}}, on_fault="raise"))


def test_only_an_error_that_ends_a_worker_reaches_the_parent():
    envs = SubprocVecEnv([forgiving])
    envs.reset()
    assert [envs.step(ZERO[None])[0][0, 0] for _ in range(4)] == [1, -1, 3, 4]
    with pytest.raises(ng.NanGuardError, match="inf in reward at step 5"):
        envs.step(ZERO[None])
    envs.processes[0].join()


def test_a_guard_over_guarded_workers_counts_their_faults():
    envs = ng.guard(SubprocVecEnv([functools.partial(guarded, {1: bad()})] * 2))
    envs.reset()
    envs.step(np.stack([ZERO, ZERO]))
    assert ng.stats(envs)["faults"] == 2
    envs.step(np.stack([ZERO, ZERO]))
    envs.close()
    assert (ng.stats(envs)["faults"], ng.stats(envs)["steps"]) == (2, 4)


def test_a_native_batch_that_claims_every_attribute_is_not_asked_for_guards():
    class Native(VecEnv):
        reset = step_async = step_wait = close = set_attr = env_is_wrapped = DummyVecEnv.close

        def get_attr(self, name, indices=None):
            return [None] * self.num_envs

        def env_method(self, name, *args, **kwargs):
            raise NotImplementedError

    assert ng.stats(ng.guard(Native(2, FREE, UNIT)))["faults"] == 0


def test_guarded_workers_are_not_asked_for_counts_in_the_middle_of_a_step():
    envs = ng.guard(SubprocVecEnv([guarded]))
    envs.reset()
    envs.step_async(ZERO[None])
    assert ng.stats(envs)["faults"] == 0
    assert envs.step_wait()[0].tolist() == [[1, 1, 1]]
    envs.step_async(ZERO[None])
    envs.close()
    assert not envs.venv.processes[0].is_alive()


@pytest.mark.parametrize("method", [pytest.param("spawn", marks=pytest.mark.slow), None])
def test_check_shields_the_workers_of_a_vec_env(method, capfd):
    acts = ["open", "h5py"]
    _, before = after_a_run(acts)
    # One act each, since HDF5 lets only one process write a file.
    makers = [functools.partial(Acting, [act], "run") for act in acts]
    result = ng.check(lambda: SubprocVecEnv(makers, method), max_steps=50)
    assert result.findings[0].fault.kind == "nan" and world() == before
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.slow
def test_under_the_callback_the_workers_bug_is_told_once_at_the_users_line(capfd):
    envs = SubprocVecEnv([lambda: ng.guard(Root(), record_dir="runs")] * 2)
    with pytest.warns(ng.NanGuardWarning) as caught:
        A2C("MlpPolicy", envs).learn(100, NanGuardCallback())
    envs.close()
    symptom, origin = (one for one in caught if one.category is ng.NanGuardWarning)
    assert symptom.filename == origin.filename == __file__
    assert str(origin.message).startswith("Origin: `np.sqrt(self.sign)`")
    printed = capfd.readouterr().err
    assert (printed.count("nanguard_env summary"), "NanGuardWarning" in printed) == (1, False)
    assert "`nanguard list runs`" in printed and "return np.sqrt(self.sign)" in printed


@pytest.mark.slow
def test_an_env_for_evaluation_does_not_tell_the_workers_bug_again():
    envs = SubprocVecEnv([lambda: ng.guard(Root())])
    exam = EvalCallback(ng.guard(Root()), eval_freq=50, verbose=0, warn=False)
    with said() as messages:
        warnings.simplefilter("ignore", RuntimeWarning)
        A2C("MlpPolicy", envs).learn(50, [NanGuardCallback(), exam])
    envs.close()
    assert ng.stats(exam.eval_env)["faults"] == 2
    assert sum("The env returned NaN" in text for text in messages) == 2
