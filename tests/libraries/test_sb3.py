"""Each inside of SB3 that we use. If an upgrade breaks one, mend libraries/sb3.py."""

from pathlib import Path

import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor, load_results
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor

from nanguard_env import NanGuardError
from nanguard_env.libraries import sb3 as insides

from ..helpers import ZERO, Scripted, episode, python

ACTIONS = ZERO[None]


class Telling(Scripted):
    def reset(self, *, seed=None, options=None):
        self.evaluation = getattr(self, "evaluation", None) or insides.evaluation_under_way()
        return super().reset(seed=seed)[0], {"asked": insides.is_asked_to_reset()}


def test_a_model_keeps_its_last_observations():
    model = PPO("MlpPolicy", Scripted(), n_steps=4, batch_size=4, n_epochs=1).learn(4)
    assert insides.last_observations(model).tolist() == [[4, 4, 4]]


def test_an_evaluation_calls_its_hook_at_each_step_with_these_names():
    callback, calls = EvalCallback(Monitor(Scripted()), n_eval_episodes=1, eval_freq=4), []
    assert hasattr(callback, insides.EVALUATION_HOOK)
    setattr(callback, insides.EVALUATION_HOOK, lambda names, _: calls.append(set(names)))
    PPO("MlpPolicy", Scripted(), n_steps=4, batch_size=4, n_epochs=1).learn(4, callback)
    used = {"i", "info", "infos", "done", "dones", "is_monitor_wrapped", "current_rewards"}
    assert [used <= names for names in calls] == [True] * 10


def test_an_evaluation_shows_its_model_and_env():
    model, batch = PPO("MlpPolicy", Scripted()), DummyVecEnv([Telling])
    evaluate_policy(model, batch, 1)
    assert batch.envs[0].evaluation == (model, batch)
    assert insides.evaluation_under_way() is None


def test_observations_are_filtered_before_they_are_kept():
    batch = DummyVecEnv([Scripted] * 2)
    insides.filter_observations(batch, lambda row, observation: observation + row)
    assert batch.reset()[:, 0].tolist() == [0, 1]


def test_a_worker_shows_what_it_is_asked_and_its_parent_raises_its_error():
    def dying():
        import multiprocessing.util

        error = NanGuardError("the true cause")
        multiprocessing.util.Finalize(None, insides.raise_in_parent, [error], exitpriority=0)

        class Dying(Telling):
            def render(self):
                raise error

        return Dying(length=1)

    batch = SubprocVecEnv([dying])
    batch.reset()
    assert batch.reset_infos[0]["asked"]
    batch.step_async(ACTIONS)
    assert insides.is_waiting(batch)
    batch.step_wait()
    assert not (insides.is_waiting(batch) or batch.reset_infos[0]["asked"])
    with pytest.raises(NanGuardError, match="the true cause"):
        batch.env_method("render")


def test_a_monitors_last_episode_is_replaced_in_its_lists_and_its_file():
    monitor = Monitor(Scripted(), str(Path.cwd()))
    episode(monitor)
    assert insides.is_monitor(monitor)
    assert insides.end_episode(monitor, [1.0, 2.0], {}, was_counted=True)["r"] == 3
    assert (monitor.get_episode_rewards(), monitor.get_episode_lengths()) == ([3], [2])
    assert load_results(".")[["r", "l"]].values.tolist() == [[3, 2]]


def test_the_monitors_of_a_batch_are_reached_after_their_reset():
    batch = DummyVecEnv([lambda: Monitor(Scripted(length=1))])
    monitors = insides.MonitorsBeneath(batch)
    batch.reset()
    info = batch.step(ACTIONS)[-1][0]
    assert monitors.mend(0, info, -5.0, is_cut=False)["r"] == -5


def test_a_vec_monitor_counts_a_step_that_it_is_given():
    monitor = VecMonitor(DummyVecEnv([Scripted]))
    step = monitor.reset(), np.array([7.0]), np.array([True]), [{}]
    assert insides.counted_by(monitor, step)[-1][0]["episode"]["r"] == 7


@pytest.mark.slow
def test_no_patch_outlasts_its_run_or_its_guard():
    script = """
import gc, torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import ConvertCallback
from nanguard_env.integrations.sb3 import NanGuardCallback
from nanguard_env.integrations.torch import guard_optimizer
from tests.helpers import Scripted

def methods():
    return PPO.train, PPO.collect_rollouts, torch.amp.GradScaler.step

def patched(*_):
    print(sum(now is not own for now, own in zip(methods(), originals)), end=" ")
    return True

def learn(callback):
    model = PPO("MlpPolicy", Scripted(), n_steps=2, batch_size=2, n_epochs=1)
    model.learn(2, [NanGuardCallback(), ConvertCallback(callback)])

originals = methods()
learn(patched)
patched()
try:
    learn(lambda *_: 1 / 0)
except ZeroDivisionError:
    pass
gc.collect()
patched()
optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
watch = guard_optimizer(optimizer)
patched()
watch.remove()
patched()
"""
    result = python("-c", script)
    assert result.stdout.split() == ["3", "3", "0", "0", "1", "0"], result.stderr
