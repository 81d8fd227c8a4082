"""SB3 set-ups that the guard must not harm, and scores that it must not flatter."""

import contextlib

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Tuple
from gymnasium.wrappers.vector import NumpyToTorch
from sb3_contrib import ARS
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback, CallbackList, EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.logger import KVWriter, Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecFrameStack,
    VecMonitor,
    VecNormalize,
)

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback

from ...helpers import INF, NAN, ZERO, Scripted, bad, incidents, python, said
from ...test_docs import snippets

pytestmark = pytest.mark.slow

VALVE = Box(0, 10, (2,))
CLEAN_RETURN = pytest.approx(-5.5)


class Rows(KVWriter, dict):
    def write(self, key_values, key_excluded, step=0):
        self.update(key_values)


def learn(env, *callbacks):
    model, rows = PPO("MlpPolicy", env, n_steps=64, n_epochs=1), Rows()
    model.set_logger(Logger(None, [rows]))
    with said() as messages:
        model.learn(128, callback=[NanGuardCallback(), *callbacks])
    return rows, messages


def cut_in_odd_episodes(**options):
    script = {t: {"reward": NAN, "in_episodes": range(1, 999, 3)} for t in (1, 2, 3)}
    return Monitor(ng.guard(Scripted(script), **options))


def test_the_return_of_clean_episodes_is_logged_beside_the_usual_one():
    rows, _ = learn(cut_in_odd_episodes())
    assert rows["rollout/ep_rew_mean"] > -5
    assert rows["rollout/ep_rew_mean_clean"] == CLEAN_RETURN
    assert "rollout/ep_rew_mean_clean" not in learn(cut_in_odd_episodes(annotate_info=False))[0]


@pytest.mark.parametrize("annotates", [True, False])
def test_a_score_that_holds_cut_episodes_is_called_out_once(annotates):
    scoring = EvalCallback(cut_in_odd_episodes(annotate_info=annotates), eval_freq=32, verbose=0)
    rows, messages = learn(ng.guard(Scripted()), CallbackList([scoring]))
    assert sum("cut an evaluation episode short" in message for message in messages) == 1
    assert rows["eval/mean_reward"] > -5
    if annotates:
        assert rows["eval/mean_reward_clean"] == CLEAN_RETURN


def refused_if(is_wrong):
    refusal = pytest.raises(ng.NanGuardError, match="score would be wrong")
    return refusal if is_wrong else contextlib.nullcontext()


@pytest.mark.parametrize(
    ("trains_guarded", "scores_guarded", "space", "is_wrong"),
    [
        (True, False, VALVE, True),
        (False, True, VALVE, True),
        (True, True, VALVE, False),
        (True, False, Discrete(2), False),
    ],
)
def test_a_score_in_other_units_is_refused(trains_guarded, scores_guarded, space, is_wrong):
    def make(guarded):
        return (ng.guard if guarded else Monitor)(Scripted(action_space=space))

    scoring = EvalCallback(make(scores_guarded), eval_freq=64, verbose=0, warn=False)
    with refused_if(is_wrong):
        assert learn(make(trains_guarded), scoring)[1] == []


def valve():
    return Scripted(action_space=VALVE)


def guarded_valve():
    return ng.guard(valve())


def with_old_normalizer():
    VecNormalize(DummyVecEnv([valve])).save("before.pkl")
    return VecNormalize.load("before.pkl", DummyVecEnv([guarded_valve]))


@pytest.mark.parametrize(
    "make",
    [
        guarded_valve,
        lambda: make_vec_env(guarded_valve, 2),
        lambda: SubprocVecEnv([guarded_valve] * 2),
        lambda: ng.guard(make_vec_env(valve, 2)),
        with_old_normalizer,
    ],
)
def test_a_model_that_was_trained_bare_gets_no_score_on_a_guarded_env(make):
    with contextlib.closing(make()) as env:
        with refused_if(True):
            evaluate_policy(PPO("MlpPolicy", valve()), env, 2)
        assert evaluate_policy(PPO("MlpPolicy", guarded_valve()), env, 2)[0] < 0
        assert {*map(type, getattr(env, "reset_infos", [{}]))} == {dict}


def test_it_gets_one_where_the_guard_keeps_the_units():
    env = Monitor(ng.guard(valve(), normalize_actions=False))
    assert evaluate_policy(PPO("MlpPolicy", valve()), env, 2)[0] == CLEAN_RETURN


def test_a_saved_model_has_the_envs_bounds_and_loads_without_this_package():
    PPO("MlpPolicy", guarded_valve()).save("model")
    script = (
        "import sys; sys.modules['nanguard_env'] = None; from stable_baselines3 import PPO;"
        "space = PPO.load('model').action_space; print(space.env_low, space.env_high)"
    )
    assert python("-c", script).stdout == "[0. 0.] [10. 10.]\n"


FAULTS = {
    "a glitch": {4: {"reward": NAN}, 6: bad()},
    "at the last step": {10: {"reward": INF}},
    "a cut": {t: {"reward": NAN, "in_episodes": [2, 3]} for t in (3, 4, 5)},
    "a cut and a bad reset": {0: {**bad(), "in_episodes": [2]}}
    | {t: {**bad(), "in_episodes": [1]} for t in (1, 2, 3)},
}


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, DummyVecEnv) for name in FAULTS), ("a cut", SubprocVecEnv)]
)
def test_monitors_beneath_a_guarded_batch_score_as_those_above_guarded_sub_envs(name, kind):
    def make():
        return Scripted(FAULTS[name])

    def scores(envs, folder):
        returns, lengths = evaluate_policy(model, envs, 8, return_episode_rewards=True)
        kept = envs.env_method("get_episode_rewards")[0]
        envs.close()
        written = pd.read_csv(f"{folder}/0.monitor.csv", skiprows=1)
        return [*returns, *lengths, *kept, *written.r, *written.l]

    model = PPO("MlpPolicy", ng.guard(make()))
    right = scores(make_vec_env(lambda: ng.guard(make()), 2, monitor_dir="above"), "above")
    envs = ng.guard(make_vec_env(make, 2, monitor_dir="beneath", vec_env_cls=kind))
    assert scores(envs, "beneath") == pytest.approx(right, abs=1e-5)


@pytest.mark.parametrize("script", FAULTS.values())
def test_a_vec_monitor_beneath_the_guard_scores_as_one_above_guarded_sub_envs(script):
    def scores(envs, name):
        returns, lengths = evaluate_policy(model, envs, 8, return_episode_rewards=True)
        envs.close()
        written = pd.read_csv(f"{name}.monitor.csv", skiprows=1)
        return [*returns, *lengths, *written.r, *written.l, envs.episode_count]

    model = PPO("MlpPolicy", ng.guard(Scripted()))
    guarded = DummyVecEnv([lambda: ng.guard(Scripted(script))] * 2)
    right = scores(VecMonitor(guarded, "above"), "above")
    monitor = VecMonitor(DummyVecEnv([lambda: Scripted(script)] * 2), "beneath")
    with said() as messages:
        envs = ng.guard(monitor)
    assert scores(envs, "beneath") == pytest.approx(right, abs=1e-5)
    assert not messages


@pytest.mark.parametrize("script", [*FAULTS.values(), {4: {"raises": KeyError()}}])
def test_a_monitor_beneath_the_guard_of_one_env_scores_as_one_above_it(script):
    def scores(env, name):
        returns, lengths = evaluate_policy(model, env, 4, return_episode_rewards=True)
        env.close()
        written = pd.read_csv(f"{name}.monitor.csv", skiprows=1)
        return [*returns, *lengths, *env.get_episode_rewards(), *written.r, *written.l]

    def guard(env):
        return ng.guard(env, recover_from=KeyError)

    model = PPO("MlpPolicy", guard(Scripted()))
    right = scores(Monitor(guard(Scripted(script)), "above"), "above")
    assert scores(guard(Monitor(Scripted(script), "beneath")), "beneath") == pytest.approx(right)


class Staged(Scripted):
    """Each evaluation of two episodes gets the next pair: a step's pay, and whether it is cut."""

    def __init__(self, *stages):
        super().__init__()
        self.episodes = [one for stage in stages for one in stage]

    def step(self, action):
        if not self.t:
            self.pay, self.breaks = self.episodes.pop(0)
        observation, _, *rest = super().step(action)
        return observation, NAN if self.breaks and self.t > 1 else self.pay, *rest


class Count(BaseCallback):
    """Keeps the best score that it is shown each time."""

    def __init__(self, owner):
        super().__init__()
        self.seen, self.owner = [], owner

    def _on_step(self):
        self.seen.append(self.owner[0].best_mean_reward)
        return True


WHOLE, CUT = False, True


@pytest.mark.parametrize("notes", [True, False, "text"])
@pytest.mark.parametrize(
    ("first", "second", "bests"),
    [
        ([(-1, WHOLE)] * 2, [(-1, CUT)] * 2, [-10]),
        ([(-1, WHOLE), (-5, WHOLE)], [(-1, WHOLE), (-5, CUT)], [-30]),
        ([(-1, CUT)] * 2, [(-2, WHOLE)] * 2, [-20]),
        ([(-2, WHOLE)] * 2, [(-1, WHOLE), (-1, CUT)], [-20, -15]),
        ([(-1, WHOLE), (-1, CUT)], [(-1, WHOLE), (-0.9, WHOLE)], [-10, -9.5]),
        ([(1, WHOLE)] * 2, [(2, WHOLE)] * 2, [10, 20]),
    ],
)
def test_cut_episodes_win_no_model_the_best_place(first, second, bests, notes):
    owner = []
    new_best, after = Count(owner), Count(owner)
    env = Monitor(ng.guard(Staged(first, second), annotate_info=notes))
    owner.append(EvalCallback(env, new_best, after, n_eval_episodes=2, eval_freq=64, verbose=0))
    learn(ng.guard(Scripted()), *owner)
    assert new_best.seen == pytest.approx(bests)
    assert after.seen[-1] == owner[0].best_mean_reward == pytest.approx(bests[-1])
    assert not {"_on_step", "on_step"} & {*vars(owner[0]), *vars(after)}


def test_a_model_with_no_torch_optimizer_is_called_out():
    class InJax(PPO):
        def train(self):
            pass

    model, rows = InJax("MlpPolicy", ng.guard(Scripted()), n_steps=64), Rows()
    model.policy.optimizer = None
    model.set_logger(Logger(None, [rows]))
    with said() as messages:
        model.learn(64, callback=NanGuardCallback())
    assert ["guards no learner" in message for message in messages] == [True]
    assert "nanguard/faults" in rows and "nanguard/skipped" not in rows


def test_training_ends_with_one_summary_if_it_had_faults(capsys):
    learn(ng.guard(Scripted())), capsys.readouterr()  # which takes what other tests have left
    learn(ng.guard(Scripted()))
    assert capsys.readouterr().err == ""
    learn(env := ng.guard(Scripted({3: bad()})))
    env.close()
    line, *origins = capsys.readouterr().err.splitlines()
    assert all(one.startswith("  Origin of ") for one in origins)
    assert "env faults: 13 (nan); steps bridged: 13." in line
    env.script = {}
    learn(env)
    assert capsys.readouterr().err == ""


def test_a_normalizer_from_before_the_guard_is_called_out_at_once():
    VecNormalize(DummyVecEnv([lambda: Scripted(action_space=VALVE)])).save("before.pkl")

    def loaded(**options):
        envs = DummyVecEnv([lambda: ng.guard(Scripted(action_space=VALVE), **options)])
        return VecNormalize.load("before.pkl", envs)

    (message,) = learn(loaded())[1]
    assert "rescaled twice" in message
    envs = loaded()
    envs.action_space = envs.venv.action_space
    assert learn(envs)[1] == learn(loaded(normalize_actions=False))[1] == []


def test_the_evaluation_page_runs_and_deploys_what_the_guard_would_send():
    names = {"MyEnv": lambda: Scripted(action_space=Box(np.float32([0, -7]), np.float32([10, 1])))}
    *steps, last = snippets("docs/evaluation.md")
    with said() as messages:
        exec("\n".join(steps), names)
    deployed, guarded = names["env"], ng.guard(names["MyEnv"]())
    guarded.step(names["model"].predict(guarded.reset()[0], deterministic=True)[0])
    np.testing.assert_allclose(deployed.received, guarded.unwrapped.received, atol=1e-6)
    exec(last, names)
    assert (names["env"].action_space, messages) == (deployed.action_space, [])


def test_ars_trains_with_the_callback():
    env = ng.guard(Scripted({3: {"reward": NAN}}))
    model = ARS("LinearPolicy", env, n_delta=1).learn(30, callback=NanGuardCallback())
    assert model.weights.isfinite().all() and ng.stats(env)["bridged"] == 4


@pytest.mark.parametrize(
    ("space", "rows", "sent"),
    [
        (Dict(on=Discrete(2), flow=VALVE), [{"on": on, "flow": ZERO} for on in (0, 1)], "flow"),
        (Tuple([Discrete(2), VALVE]), [(on, ZERO) for on in (0, 1)], 1),
    ],
)
def test_a_vec_env_takes_an_action_with_parts_for_each_row(space, rows, sent):
    envs = ng.guard(DummyVecEnv([lambda: Scripted(action_space=space)] * 2))
    envs.reset()
    envs.step(rows)
    (received,) = envs.envs[1].received
    assert (received[sent].tolist(), received["on" if sent == "flow" else 0]) == ([5, 5], 1)
    spoilt = {"on": 1, "flow": ZERO * NAN} if sent == "flow" else (1,)
    with pytest.raises(
        ng.NanGuardError, match=r"policy sent (NaN in action.flow.* in sub-env 1|a malformed)"
    ):
        envs.step([rows[0], spoilt])


def test_a_glitch_beneath_a_vec_frame_stack_is_bridged():
    envs = ng.guard(VecFrameStack(DummyVecEnv([lambda: Scripted({3: bad(t=3)})]), 4))
    envs.reset()
    frames = [envs.step(ZERO[None])[0] for _ in range(9)]
    assert frames[4].reshape(4, 3)[:, 1].tolist() == [2, 2, 4, 5]
    assert len(incidents()) == 1


def test_a_write_reaches_the_vec_env_beneath():
    inner = VecNormalize(DummyVecEnv([Scripted]))
    ng.guard(inner).training = False
    assert inner.training is False


def test_the_counts_of_closed_workers_are_refused_clearly():
    envs = SubprocVecEnv([lambda: ng.guard(Scripted())])
    envs.close()
    with pytest.raises(ng.NanGuardError, match="are closed"):
        ng.stats(envs)


def test_numpy_to_torch_takes_the_default_note():
    def step(**options):
        sub_envs = gym.vector.SyncVectorEnv([lambda: ng.guard(Scripted({1: bad()}), **options)])
        envs = NumpyToTorch(sub_envs)
        return envs.step(envs.reset()[0][:, :2])[0]

    with pytest.raises(Exception, match=r"DLPack|convert|object"):
        step(annotate_info="text")
    assert step().isfinite().all()


def test_an_envs_own_episode_entry_is_no_monitors():
    def counting():
        return Monitor(ng.guard(Scripted({2: {"info": {"episode": None}}})))

    rows, _ = learn(counting(), EvalCallback(counting(), eval_freq=64, verbose=0))
    assert rows["rollout/ep_rew_mean_clean"] == CLEAN_RETURN


def test_a_cut_in_training_is_not_blamed_on_an_evaluation_on_the_same_env():
    env = Monitor(ng.guard(Scripted({t: {"reward": NAN, "in_episodes": [1]} for t in (1, 2, 3)})))
    _, messages = learn(env, EvalCallback(env, eval_freq=128, verbose=0))
    assert ng.stats(env)["cut"] == 1
    assert not any("evaluation" in message for message in messages)


def test_a_bare_evaluation_env_is_called_out_if_the_guard_clips_what_the_model_sees():
    scoring = EvalCallback(Monitor(Scripted()), eval_freq=64, verbose=0)
    (message,) = learn(ng.guard(Scripted(), observation_bounds=(-1, 1)), scoring)[1]
    assert "evaluation env is bare" in message
