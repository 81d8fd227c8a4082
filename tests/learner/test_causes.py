import json
import re
import sys
import threading
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import A2C, DQN, PPO, SAC, TD3
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn
from torch.distributions import Distribution
from torch.utils._python_dispatch import _get_current_dispatch_mode

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback
from nanguard_env.integrations.torch import guard_optimizer
from nanguard_env.origin import schedule

from ..helpers import files, incidents, nanguard, python
from .failures import FAILURES, LearnedReward, Ours, Target, Whitening, learn, loop
from .learners import WITHOUT_THE_PACKAGE, spoil_gradient

MISSED = {"timestamp_under_clipping"}


def told(run, *arguments, **settings):
    """Our warnings, and our error. That of a distribution is dropped."""
    errors = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            run(*arguments, **settings)
        except ng.NanGuardError as error:
            errors.append(str(error))
        except ValueError as error:
            assert "Expected parameter" in str(error)
    return "\n".join([str(w.message) for w in caught if w.category is ng.NanGuardWarning] + errors)


def is_tracing():
    return _get_current_dispatch_mode() is not None


@pytest.mark.parametrize("name", FAILURES)
def test_the_true_cause_is_named_and_no_other(name):
    text = told(FAILURES[name].run, Ours())
    assert FAILURES[name].judge(text) == ("missed" if name in MISSED else "right"), text


def test_a_bug_in_the_loss_blames_no_setting_though_a_feature_is_large():
    text = told(loop, Ours(), lambda model, x, _: (-model(x + 5000).abs()).log().square().mean())
    assert "`log` gave nan" in text
    assert "learning rate" not in text and "network sees" not in text


def test_with_no_evidence_it_says_so():
    class Hasty(Ours):
        def optimizer(self, optimizer, model):
            guard_optimizer(optimizer, model, max_skips=1)

    text = told(FAILURES["hidden_branch"].run, Hasty())
    assert "No figure points to a cause" in text and "learning rate" not in text


@pytest.mark.slow
def test_the_origin_is_in_each_incident_and_is_shown_and_reported(tmp_path):
    failure = FAILURES["zero_distance"]
    told(failure.run, Ours())
    assert [(one.response, one.origin.line) for one in incidents()] == [
        ("skipped", failure.line),
        ("raised", failure.line),
    ]
    assert f"failures.py:{failure.line}" in nanguard("show", files()[0]).stdout
    shown = json.loads(nanguard("show", files()[0], "--json").stdout)
    assert shown["origin"]["operation"] == "SqrtBackward0"
    nanguard("report", "--out", "page.html")
    assert "gap.square().sum(-1).sqrt()" in (tmp_path / "page.html").read_text(encoding="utf-8")


def one_bad_update(model=None):
    """Returns a function that makes more, and says whether they are traced."""
    model = nn.Linear(4, 3) if model is None else model
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    spoil_gradient(next(model.parameters()), {2})
    watch = guard_optimizer(optimizer, model)

    def update(times=1):
        for _ in range(times):
            optimizer.zero_grad()
            model(torch.ones(2, 4)).square().sum().backward()
            optimizer.step()
        return is_tracing()

    assert not update()
    assert update()
    return update, watch


def test_the_trace_ends_after_its_updates(monkeypatch):
    monkeypatch.setattr(schedule, "TRIES", [(100.0, 5)])
    update, watch = one_bad_update()
    assert (update(4), update(), watch.stats()["skipped"]) == (True, False, 1)


def test_the_trace_ends_after_its_time_even_if_no_update_comes(monkeypatch):
    monkeypatch.setattr(schedule, "TRIES", [(0.05, 1000)])
    _held = one_bad_update()
    for _ in range(20_000):
        torch.ones(3, requires_grad=True).sum().backward()
        if not is_tracing():
            break
    assert (is_tracing(), sys.getprofile()) == (False, None)


def test_the_trace_ends_with_the_guard_and_stays_in_its_thread():
    _, watch = one_bad_update()
    seen = []
    thread = threading.Thread(target=lambda: seen.append(is_tracing()))
    thread.start()
    thread.join()
    watch.remove()
    assert (seen, is_tracing()) == ([False], False)


def test_a_learner_is_traced_while_another_holds_the_trace():
    update, watch = one_bad_update()
    failure = FAILURES["zero_distance"]
    assert failure.judge(told(failure.run, Ours())) == "right"
    assert update()
    watch.remove()
    assert not is_tracing()


def test_two_learners_that_fail_in_turn_both_get_their_line():
    def train():
        models = [nn.Linear(2, 1), nn.Linear(2, 1)]
        optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
        for optimizer, model in zip(optimizers, models, strict=True):
            guard_optimizer(optimizer, model)
        for _ in range(4):
            for optimizer, model, bug in zip(optimizers, models, ["log", "sqrt"], strict=True):
                optimizer.zero_grad()
                getattr(-model(torch.ones(2)).exp(), bug)().square().sum().backward()
                optimizer.step()

    text = told(train)
    assert "`log` gave nan" in text and "`sqrt` gave nan" in text and not is_tracing()


@pytest.mark.slow
def test_a_compiled_model_is_traced_and_is_compiled_again_afterwards():
    runs = []

    def counting(graph, _):
        return lambda *inputs: runs.append(None) or graph(*inputs)

    update, watch = one_bad_update(torch.compile(nn.Linear(4, 3), backend=counting, fullgraph=True))
    assert (update(3), len(runs)) == (True, 2)
    watch.remove()
    assert (update(), len(runs)) == (False, 3)


@pytest.mark.slow
def test_a_trace_leaves_torchs_checks_of_distributions_on():
    code = """
import torch
from nanguard_env.integrations.torch import guard_optimizer
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
guard_optimizer(optimizer, model)
for _ in range(3):
    optimizer.zero_grad()
    (-model(torch.ones(1)).exp()).sqrt().backward()
    optimizer.step()
torch.distributions.Normal(torch.nan, 1)
"""
    said = python("-c", code).stderr  # a process in which nothing was ever compiled
    assert "`sqrt` gave nan" in said and "ValueError: Expected parameter loc" in said


def test_a_mask_in_a_buffer_or_a_transformed_std_is_no_fault():
    model = nn.Linear(4, 3)
    model.register_buffer("mask", torch.tensor([0, -torch.inf, 0]))
    model.std = nn.Parameter(torch.zeros(1))

    def loss(model, x, _):
        return (model(x) + model.mask).softmax(-1)[:, 0].mean() + model.std.exp().sum()

    assert (told(loop, Ours(), loss, model), files()) == ("", [])


def test_in_a_plain_loop_a_wrapper_above_the_guard_is_named():
    class Root(gym.ObservationWrapper):
        def observation(self, observation):
            return np.sqrt(observation + np.float32(0.5))

    env = gym.wrappers.ClipReward(Root(ng.guard(Target())), -1, 1)
    env.reset(seed=0)

    class WithEnv(Ours):
        def optimizer(self, optimizer, model):
            guard_optimizer(optimizer, model, env=env)

    def loss(model, *_):
        return model(torch.as_tensor(env.step(np.zeros(1, np.float32))[0])).sum()

    assert "made above the guard, by Root." in told(loop, WithEnv(), loss, nn.Linear(2, 1))


def test_under_sb3_a_bad_gradient_is_traced_and_rollouts_are_not():
    class Norm(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 2)
            self.weight = nn.Parameter(torch.ones(2))

        def forward(self, x):
            return x + (self.weight * x[:, 1:]).norm(dim=1, p=2, keepdim=True).sqrt()

    class Watched(Target):
        def step(self, action):
            assert not is_tracing()
            return super().step(action)

    text = told(learn, Ours(), TD3, 130, Watched, policy_kwargs={"features_extractor_class": Norm})
    assert "In the backward pass of Norm, `SqrtBackward0`" in text
    assert not is_tracing()


@pytest.mark.parametrize("is_validated", [True, False], ids=["validated", "as after compile"])
@pytest.mark.parametrize("algorithm", [A2C, SAC, TD3])
def test_a_nan_in_the_forward_pass_names_its_module(algorithm, is_validated):
    Distribution.set_default_validate_args(is_validated)
    policy = {"features_extractor_class": Whitening}
    settings = {} if algorithm is A2C else {"learning_starts": 0, "gradient_steps": 0}
    text = told(learn, Ours(), algorithm, 200, policy_kwargs=policy, **settings)
    assert FAILURES["features_extractor"].judge(text) == "right", text


def test_a_buffer_that_cannot_be_read_does_not_end_the_run():
    class Packed(ReplayBuffer):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings)
            del self.obs_shape

    model = TD3("MlpPolicy", ng.guard(Target()), replay_buffer_class=Packed, seed=0)
    spoil_gradient(next(model.critic.parameters()), {2})
    assert "The update was skipped" in told(model.learn, 110, NanGuardCallback())
    assert model.num_timesteps == 110


def test_an_error_of_the_envs_own_gets_no_verdict():
    class Picky(Target):
        def step(self, action):
            raise ValueError("Expected parameter mass")

    assert "In the learner" not in told(learn, Ours(), PPO, 64, Picky)


@pytest.mark.slow
def test_what_is_saved_in_the_middle_of_a_run_loads_without_the_package(tmp_path):
    class Saving(Ours):
        def callback(self):
            return [NanGuardCallback(), CheckpointCallback(32, ".", save_vecnormalize=True)]

    told(learn, Saving(), PPO, 64, outer=lambda envs: VecNormalize(LearnedReward(envs)))
    assert b"nanguard" not in next(tmp_path.glob("*.pkl")).read_bytes()
    code = "from stable_baselines3 import PPO; PPO.load('rl_model_32_steps')"
    assert python("-c", WITHOUT_THE_PACKAGE + code).returncode == 0


@pytest.mark.slow
def test_a_raw_feature_is_no_cause_once_the_network_scales_it():
    class Scaled(BaseFeaturesExtractor):
        def __init__(self, space):
            super().__init__(space, 2)

        def forward(self, x):
            return x / torch.tensor([1, 3000])

    settings = {"policy_kwargs": {"features_extractor_class": Scaled}}
    assert told(learn, Ours(), TD3, 320, lambda: Target(offset=3000), **settings) == ""


@pytest.mark.parametrize("is_lasting", [True, False])
@pytest.mark.slow
def test_a_burst_that_fills_one_short_rollout_is_no_raw_feature(is_lasting):
    class Landing(gym.ObservationWrapper):
        steps = 0

        def observation(self, observation):
            self.steps += 1
            return observation + np.float32([0, 3000 * (is_lasting or 700 < self.steps < 950)])

    linear = {"policy_kwargs": {"net_arch": []}}
    text = told(learn, Ours(), A2C, 1200, lambda: Landing(Target()), **linear)
    assert ("a raw feature pins" in text) == is_lasting


@pytest.mark.slow
def test_ent_coef_that_a_raw_feature_drives_up_is_put_down_to_it():
    text = told(learn, Ours(), SAC, 320, lambda: Target(offset=1e6), learning_rate=0.02)
    (line,) = re.findall(r".*\n.*ent_coef has run away.*", text)
    assert line.startswith("observation[1]") and "target_entropy" not in line


@pytest.mark.parametrize(
    ("algorithm", "name"),
    [(one, "CartPole-v1") for one in (PPO, A2C, DQN)]
    + [(one, name) for one in (PPO, A2C, SAC, TD3) for name in ("Pendulum-v1", "Humanoid-v5")],
)
@pytest.mark.slow
def test_a_healthy_run_is_quiet_and_bit_identical(algorithm, name):
    class Bare(Ours):
        def env(self, env):
            return env

        def callback(self):
            return None

    class SameUnits(Ours):
        def env(self, env):
            return ng.guard(env, normalize_actions=False, observation_bounds="keep")

    models = []
    for watcher in (Bare(), SameUnits()):
        run = lambda w=watcher: models.append(learn(w, algorithm, 256, lambda: gym.make(name)))  # noqa: E731
        assert (told(run), files()) == ("", [])
    bare, guarded = (model.policy.parameters_to_vector() for model in models)
    assert bare.tobytes() == guarded.tobytes()
