import functools
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from sb3_contrib import TRPO, MaskablePPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO, SAC, HerReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, ConvertCallback
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecCheckNan
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import nanguard_env as ng
from examples.runaway_point import RunawayPoint
from nanguard_env.integrations.sb3 import NanGuardCallback

from ...adapters.test_vector import guarded
from ...buggy_envs import PriceTable
from ...gymnasium_ids import HEALTHY_IDS
from ...helpers import FREE, INF, NAN, Scripted, bad, files, incidents, nanguard, python
from ...learner.learners import WITHOUT_THE_PACKAGE, is_finite, spoil_gradient
from ...test_compose import outcome


@pytest.mark.parametrize("env_id", HEALTHY_IDS)
def test_sb3s_checker_passes_wherever_it_does_bare(env_id):
    env = ng.guard(env_id)
    assert outcome(check_env, env) in (None, outcome(check_env, gym.make(env_id)))
    assert (ng.stats(env)["faults"], files()) == (0, [])


def test_seeded_ppo_on_hopper_gives_identical_weights():
    def weights(env, callback=None):
        model = PPO("MlpPolicy", env, n_steps=128, n_epochs=2, seed=0).learn(384, callback=callback)
        return model.policy.state_dict()

    ours = weights(ng.guard("Hopper-v5"), NanGuardCallback())
    torch.testing.assert_close(ours, weights(gym.make("Hopper-v5")), rtol=0, atol=0)


@pytest.mark.parametrize("algorithm", [PPO, SAC])
def test_unbounded_actions_are_refused_bare(algorithm):  # the examples train them guarded
    with pytest.raises(AssertionError, match="finite lower and upper bound"):
        algorithm("MlpPolicy", RunawayPoint())


@pytest.mark.parametrize("low", [-np.finfo(np.float32).max, 1.0], ids=["dtype-max", "zero width"])
def test_bounds_that_sac_divides_by(low):
    def make():
        env = RunawayPoint()
        env.action_space = Box(low, abs(low), (1,))
        return env

    with pytest.raises(ValueError, match="nan"):
        SAC("MlpPolicy", make(), learning_starts=5, seed=0).learn(30)
    model = SAC("MlpPolicy", ng.guard(make()), learning_starts=5, seed=0).learn(30)
    assert is_finite(model.policy.state_dict())


class Masked(Scripted):
    """Its script holds in every third episode."""

    def __init__(self, script):
        script = {t: {**line, "in_episodes": range(2, 999, 3)} for t, line in script.items()}
        super().__init__(script, action_space=Discrete(3))
        self.mask, self.illegal_moves = [1, 1, 0], 0

    def _result(self):
        *rest, info = super()._result()
        self.mask = info.get("mask", [1, 1, 0])
        return *rest, info

    def step(self, action):
        self.illegal_moves += not self.mask[action]
        return super().step(action)

    def action_masks(self):
        return np.array(self.mask, bool)


def maskable_ppo_survives(env):
    model = MaskablePPO("MlpPolicy", env, n_steps=128, n_epochs=2, seed=0)
    try:
        model.learn(256)
    except ValueError:
        return False
    return is_finite(model.policy.state_dict()) and not env.unwrapped.illegal_moves


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ({5: {"reward": NAN}}, "nan"),
        ({5: {"reward": INF}}, "inf"),
        ({5: {"reward": 1e39}}, "magnitude"),
        ({10: bad()}, "nan"),
        ({5: {"reward": 1e38}}, "magnitude"),
        ({5: {"info": {"mask": [0, 0, 0]}}}, "empty_mask"),
    ],
    ids=[
        "reward nan",
        "reward inf",
        "reward 1e39",
        "last observation",
        "reward 1e38",
        "empty mask",
    ],
)
def test_maskable_ppo_breaks_bare_and_not_guarded(script, kind):
    assert not maskable_ppo_survives(Masked(script))
    env = ng.guard(Masked(script))
    assert maskable_ppo_survives(env)
    assert list(ng.stats(env)["by_kind"]) == [kind]


def test_an_action_masker_beneath_the_guard_is_checked():
    env = ng.guard(ActionMasker(Masked({}), lambda inner: np.array([inner.t < 3, 0, 0], bool)))
    MaskablePPO("MlpPolicy", env, n_steps=32, batch_size=32, n_epochs=1).learn(32)
    assert list(ng.stats(env)["by_kind"]) == ["empty_mask"]


def test_a_last_minibatch_of_one_dies_bare_and_is_refused_before_the_first_step():
    with pytest.raises(ValueError, match=r"nan|Simplex"):
        MaskablePPO("MlpPolicy", Masked({}), n_steps=65).learn(130)
    model = MaskablePPO("MlpPolicy", Masked({}), n_steps=65)
    with pytest.raises(ng.NanGuardError, match="batch_size=64"):
        model.learn(130, callback=NanGuardCallback())
    assert model.num_timesteps == 0
    PPO("MlpPolicy", Masked({}), n_steps=65).learn(65, callback=NanGuardCallback())


class Reach(Scripted):
    def __init__(self):
        space = Dict(observation=FREE, achieved_goal=FREE, desired_goal=FREE)
        good = dict.fromkeys(space, np.ones(3, np.float32))
        line = {"observation": {**good, "achieved_goal": bad()["observation"]}, "in_episodes": [12]}
        super().__init__({4: line}, space, good=good)

    def step(self, action):
        observation, _, *rest = super().step(action)
        goals = observation["achieved_goal"], observation["desired_goal"]
        return observation, float(self.compute_reward(*goals, {})), *rest

    def compute_reward(self, achieved, desired, info):
        return -np.linalg.norm(achieved - desired, axis=-1)


def test_a_goal_env_under_her():
    def train(env):
        her = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 999, "learning_starts": 120}
        model = SAC("MultiInputPolicy", env, seed=0, policy_kwargs={"net_arch": [16]}, **her)
        return model.learn(140)

    with pytest.raises(ValueError, match="nan"):
        train(Reach())
    check_env(ng.guard(Reach()))
    env = ng.guard(Reach())
    assert is_finite(train(env).policy.state_dict())
    assert (ng.stats(env)["cut"], ng.stats(env)["bridged"]) == (1, 0)


class LogReach(Reach):
    """Its steps are healthy, but a goal that was reached pays infinity."""

    def __init__(self):
        super().__init__()
        self.script = {}

    def _result(self):
        observation, *rest = super()._result()
        return observation | {"achieved_goal": np.full(3, self.t + 2, np.float32)}, *rest

    def compute_reward(self, achieved, desired, info):
        with np.errstate(divide="ignore"):
            return -np.log(np.linalg.norm(achieved - desired, axis=-1))


def train_her(env):
    her = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 999, "learning_starts": 20}
    return SAC("MultiInputPolicy", env, seed=0, policy_kwargs={"net_arch": [16]}, **her).learn(30)


@pytest.mark.parametrize("wrap", [LogReach, lambda: DummyVecEnv([LogReach])])
def test_the_rewards_that_her_asks_for_are_checked(wrap):
    with pytest.raises(ValueError, match="nan"):
        train_her(wrap())
    with pytest.warns(ng.NanGuardWarning, match="compute_reward returned inf.*\n.*exactly 0"):
        assert is_finite(train_her(env := ng.guard(wrap())).policy.state_dict())
    assert ng.stats(env)["by_field"] == {"compute_reward": 10}
    goals = incidents()[0].observation
    np.testing.assert_array_equal(goals["achieved_goal"], goals["desired_goal"])
    assert ng.replay(incidents()[0].path, LogReach).outcome == "impossible"


def test_they_can_be_filled_and_stop_the_run_if_they_are_frequent():
    goals = np.float32([[1, 1, 1], [2, 2, 2]]), np.float32([[1, 1, 1], [2, 2, 3]]), [{}, {}]
    env = ng.guard(LogReach(), fill={"reward": {"posinf": 5}})
    assert (env.compute_reward(*goals).tolist(), ng.stats(env)["faults"]) == ([5, 0], 0)
    env = ng.guard(LogReach(), fault_reward=-3)
    assert env.compute_reward(*goals).tolist() == [-3, 0]
    with pytest.raises(ng.NanGuardError, match="too often"):
        for _ in range(20):
            env.compute_reward(*goals)


def test_an_update_that_spoils_trpos_actor_is_undone():
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.dropout(torch.tanh(x), 0.6, self.training)

    def trpo():
        policy = {"activation_fn": Noisy, "log_std_init": -2, "ortho_init": False, "net_arch": [8]}
        sizes = {"n_steps": 16, "batch_size": 16, "n_critic_updates": 1}
        return TRPO("MlpPolicy", ng.guard("Pendulum-v1"), seed=0, policy_kwargs=policy, **sizes)

    with pytest.raises(ValueError, match="nan"):
        trpo().learn(640)
    callback = NanGuardCallback()
    with pytest.warns(ng.NanGuardWarning, match="(?s)line_search_max_step_size = .*was undone"):
        model = trpo().learn(640, callback)
    assert is_finite(model.policy.state_dict()) and callback.stats()["skipped"] > 0
    with pytest.raises(ng.NanGuardError, match="the run stops here"):
        trpo().learn(640, NanGuardCallback(max_skips=1))


@pytest.mark.slow
def test_an_incident_from_a_late_episode_of_training_replays_in_a_new_process():
    env = ng.guard(PriceTable())
    PPO("MlpPolicy", env, n_steps=512, n_epochs=1, seed=0).learn(3584)
    late = incidents()[-1]
    assert late.episode == 18
    assert nanguard("replay", late.path).returncode == 0


def test_make_vec_env_takes_a_registered_id_and_a_partial():
    for source in (ng.register("Pendulum-v1"), functools.partial(ng.guard, "Pendulum-v1")):
        env = make_vec_env(source, 2)
        env.reset()
        env.step(np.zeros((2, 1), np.float32))
        assert ng.stats(env)["steps"] == 2


START_METHODS = [pytest.param("spawn", marks=pytest.mark.slow)]
if "forkserver" in torch.multiprocessing.get_all_start_methods():
    START_METHODS.append("forkserver")


@pytest.mark.parametrize("start_method", [None, *START_METHODS])
def test_guarded_sub_envs_recover_and_their_errors_reach_the_parent(start_method):
    lasting = {t: {**bad(), "in_episodes": [1]} for t in range(2, 10)}
    strict = functools.partial(
        guarded, {7: bad()}, on_fault="raise", record_dir=Path("strict").absolute()
    )
    makers = [strict, functools.partial(guarded, lasting, record_dir=None)]
    env = SubprocVecEnv(makers, start_method) if start_method else DummyVecEnv(makers)
    env.reset()
    seen = [env.step(np.zeros((2, 2), np.float32))[0][:, 1].tolist() for _ in range(6)]
    assert seen == [[1, 1], [2, 1], [3, 1], [4, 0], [5, 1], [6, 2]]
    assert (ng.stats(env)["steps"], ng.stats(env)["cut"]) == (12, 1)
    with pytest.raises(ng.NanGuardError, match="NaN in observation") as caught:
        env.step(np.zeros((2, 2), np.float32))
    assert files("strict")[0].name in str(caught.value)
    for process in getattr(env, "processes", ()):
        process.kill()


BYTES = {"observation_space": Box(0, 255, (3,), np.uint8), "good": np.ones(3, np.uint8)}
BATCH_FAULTS = {
    "observation": (functools.partial(Scripted, {2: bad()}), "nan"),
    "terminal observation": (functools.partial(Scripted, {10: bad()}), "nan"),
    "float64 1e39": (functools.partial(Scripted, {2: {"observation": np.full(3, 1e39)}}), "inf"),
    "reward 1e30": (functools.partial(Scripted, {2: {"reward": 1e30}}), "magnitude"),
    "reward None": (functools.partial(Scripted, {2: {"reward": None}}), "nan"),
    "uint8": (functools.partial(Scripted, {2: bad()}, **BYTES), "nan"),
    "mask": (functools.partial(Masked, {2: {"info": {"mask": [0, 0, 0]}}}), "empty_mask"),
}
MISSED_BY_VEC_CHECK_NAN = {"terminal observation", "reward 1e30", "uint8", "mask"}


def raises(env, expect_finite=False):
    env.reset()
    try:
        for _ in range(15):
            observations, rewards, _, infos = env.step(np.array([env.action_space.sample()] * 2))
            if expect_finite:
                assert observations.dtype == env.observation_space.dtype
                assert is_finite([observations, rewards, infos[1].get("terminal_observation")])
    except ValueError:
        return True
    return False


@pytest.mark.parametrize("name", BATCH_FAULTS)
def test_a_batch_guard_catches_what_vec_check_nan_does_and_what_it_misses(name):
    make, kind = BATCH_FAULTS[name]
    peer = VecCheckNan(DummyVecEnv([make] * 2), raise_exception=True)
    assert raises(peer) == (name not in MISSED_BY_VEC_CHECK_NAN)
    env = ng.guard(DummyVecEnv([make] * 2))
    raises(env, expect_finite=True)
    assert incidents()[0].kind == kind


def test_a_batch_guard_over_workers_sees_what_they_do_not_cast():
    script = {1: {"observation": np.full(3, 1e39)}, 3: {"reward": 1e39}, 5: {"reward": None}}
    env = ng.guard(SubprocVecEnv([Scripted, functools.partial(Scripted, script)]))
    env.reset()
    assert is_finite([env.step(np.zeros((2, 2), np.float32))[:2] for _ in range(6)])
    assert [(one.kind, one.sub_env) for one in incidents()] == [
        ("magnitude", 1),
        ("magnitude", 1),
        ("malformed", 1),
    ]
    env.close()


def small(algorithm, env=None, **settings):
    settings["policy_kwargs"] = {"net_arch": [16]}
    if algorithm is SAC:
        settings["train_freq"] = 4
        return SAC("MlpPolicy", ng.guard(env or "Pendulum-v1"), seed=0, batch_size=32, **settings)
    env = env or (Masked({}) if algorithm is MaskablePPO else "Pendulum-v1")
    return algorithm("MlpPolicy", ng.guard(env), n_steps=128, seed=0, **settings)


@pytest.mark.parametrize("algorithm", [PPO, SAC, MaskablePPO])
def test_one_nan_gradient_leaves_weights_state_and_checkpoint_finite(algorithm):
    def spoilt():
        model = small(algorithm)
        spoil_gradient(next(model.policy.parameters()), [3])
        return model

    with pytest.raises(ValueError, match="nan"):
        spoilt().learn(256)
    with pytest.warns(ng.NanGuardWarning, match="gradient of .* is NaN"):
        model = spoilt().learn(256, callback=NanGuardCallback())
    model.save("model")
    assert is_finite([model.get_parameters(), algorithm.load("model").get_parameters()])
    assert model.logger.name_to_value["nanguard/skipped"] == 1


@pytest.mark.parametrize("algorithm", [PPO, SAC, MaskablePPO])
def test_a_healthy_run_is_quiet_identical_and_can_be_resumed(algorithm):
    callback = NanGuardCallback()
    with warnings.catch_warnings():
        warnings.simplefilter("error", ng.NanGuardWarning)
        ours = small(algorithm).learn(256, callback).learn(128, callback, reset_num_timesteps=False)
    bare = small(algorithm).learn(256).learn(128, reset_num_timesteps=False)
    torch.testing.assert_close(ours.policy.state_dict(), bare.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_model_saved_in_mid_training_loads_without_the_package():
    small(SAC).learn(120, [NanGuardCallback(max_log_std=1), CheckpointCallback(110, ".", "sac")])
    result = python(
        "-c", f"{WITHOUT_THE_PACKAGE}from stable_baselines3 import SAC; SAC.load('sac_110_steps')"
    )
    assert result.returncode == 0, result.stderr


def test_a_rising_log_std_names_the_settings_and_a_cap_holds_it():
    settings = {"ent_coef": 5.0, "learning_rate": 0.1}
    with pytest.warns(
        ng.NanGuardWarning, match=r"ent_coef \(now 5.0\) or learning_rate \(now 0.1\)"
    ):
        small(PPO, **settings).learn(640, NanGuardCallback())
    model = small(PPO, **settings).learn(640, NanGuardCallback(max_log_std=1))
    assert model.policy.log_std.max() <= 1


def test_sacs_log_std_is_watched_and_capped():
    def diverge(*_):
        model.actor.log_std.bias.data += 10 * (model.num_timesteps == 250)
        return True

    model = small(SAC)
    with pytest.warns(ng.NanGuardWarning, match="log_std has reached"):
        model.learn(320, [NanGuardCallback(), ConvertCallback(diverge)])
    model.learn(110, NanGuardCallback(max_log_std=0.5))
    assert model.actor.action_dist.distribution.scale.log().max() <= 0.5 + 1e-6


def test_the_counts_reach_tensorboard():
    model = small(PPO, Scripted({3: bad()}), tensorboard_log="board", verbose=1)
    model.learn(256, NanGuardCallback())
    board = EventAccumulator("board/PPO_1").Reload()
    assert [event.value for event in board.Scalars("nanguard/faults")] == [13, 26]
    assert board.Scalars("nanguard/field/observation")[-1].value == 26
    assert 0.2 < board.Scalars("nanguard/actions_at_bound")[-1].value < 0.45  # P(|N(0, 1)| > 1)
    assert board.Scalars("nanguard/grad_norm")


@pytest.mark.slow
def test_check_stops_an_unguarded_script_before_it_learns(tmp_path):
    (tmp_path / "run.py").write_text(
        "from stable_baselines3 import PPO\nfrom tests.helpers import Scripted\n"
        "model = PPO('MlpPolicy', Scripted())\nmodel.learn(0).save('model')\n"
    )
    assert nanguard("check", "run.py:Scripted", "--max-steps", 100).returncode == 0
    assert not (tmp_path / "model.zip").exists()
