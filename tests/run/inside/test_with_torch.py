"""Simulators, SB3's VecEnvs and optimizers."""

import copy
import io
import pickle

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CallbackList, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize

import nanguard_env as ng
from nanguard_env.integrations.sb3 import NanGuardCallback
from nanguard_env.integrations.torch import guard_optimizer
from nanguard_env.run.guards import every

from ...batch.tensors.simulators import Direct, Managed, Vector
from ...helpers import FREE, NAN, UNIT, Scripted, bad, episode, files, incidents, said
from .helpers import give, summary, unguarded


def play(env, steps=12, size=3.0):
    env.reset()
    actions = torch.full((4, 2), size)
    played = [copy.deepcopy(env.step(actions)[:4]) for _ in range(steps)]
    return played, env.received is actions


@pytest.mark.parametrize("kind", [Direct, Managed, Vector])
def test_a_healthy_simulator_gets_the_very_actions_and_answers_the_same(kind):
    with unguarded():
        bare, _ = play(kind(), 30)
    with said() as messages:
        guarded, has_own_actions = play(kind(), 30)
    torch.testing.assert_close(guarded, bare, rtol=0, atol=0)
    assert has_own_actions and (messages, files()) == ([], [])
    assert summary().splitlines()[1:] == [
        f"  Guarded envs: {kind.__name__}.",
        "  Guarded learners: none.",
    ]


@pytest.mark.parametrize("kind", [Direct, Managed])
def test_a_simulators_row_is_restarted_as_by_guard(kind):
    with unguarded():
        assert "nan" in str(play(kind({3: 2})))
        expected, _ = play(ng.guard(kind({3: 2}), record_dir=None))
    torch.testing.assert_close(play(env := kind({3: 2}))[0], expected, rtol=0, atol=0)
    assert ng.stats(env)["cut"] == 1 and incidents()[0].sub_env == 2


class Scene(Direct):
    """As ManiSkill's envs, which the guard refuses unless a VectorEnv is around them."""

    is_vector_env = False


class AroundScene(Vector):
    def reset(self, *, seed=None, options=None):
        self.scene = Scene()
        self.scene.reset()
        return super().reset()


def test_a_batch_around_an_env_that_would_be_refused_is_guarded():
    assert "nan" not in str(play(AroundScene({3: 1}), 4))
    assert "Guarded envs: AroundScene.\n" in summary() and "Not guarded" not in summary()


class Native(VecEnv):
    """With as little of the interface as people write."""

    def __init__(self):
        self.t = 0
        super().__init__(2, FREE, UNIT)

    def reset(self):
        return np.zeros((2, 3), np.float32)

    def step_async(self, actions):
        self.t += 1

    def step_wait(self):
        rewards = np.float32([1, NAN if self.t % 20 == 3 else 1])
        return np.ones((2, 3), np.float32), rewards, np.full(2, self.t % 10 == 0), [{}, {}]

    def get_attr(self, attr_name, indices=None):
        return [None] * 2

    def env_is_wrapped(self, wrapper_class, indices=None):
        return [False] * 2

    close = set_attr = env_method = lambda *_, **__: None


class WithOnlyStep(Native):
    def step(self, actions):
        self.t += 1
        return super().step_wait()

    step_async = step_wait = None


@pytest.mark.parametrize("make", [Native, WithOnlyStep, lambda: VecNormalize(VecMonitor(Native()))])
def test_a_native_vec_env_is_guarded(make):
    model = PPO("MlpPolicy", env := make(), n_steps=16, batch_size=16, n_epochs=1).learn(64)
    assert all(one.isfinite().all() for one in model.policy.parameters())
    assert (ng.stats(env)["bridged"], ng.stats(env)["steps"]) == (2, 64)
    assert "updates skipped" not in summary() and "Guarded learners: PPO." in summary()


def spoil_one_gradient(parameter):
    factors = iter([1, NAN])
    parameter.register_hook(lambda gradient: gradient * next(factors, 1))


@pytest.mark.parametrize("given", [None, lambda *_: True, [], CallbackList([])])
def test_sb3_gets_the_callback_whatever_it_was_given(given):
    model = SAC("MlpPolicy", Scripted(), learning_starts=4, batch_size=4)
    spoil_one_gradient(next(model.actor.parameters()))
    model.learn(12, given)
    assert "updates skipped: 1." in summary() and "Guarded learners: SAC." in summary()
    assert "the env's output was finite" in incidents()[0].fault.detail


def test_a_scripts_own_callback_keeps_its_options():
    give(max_skips=1)
    model, own = PPO("MlpPolicy", Scripted(), n_steps=64), NanGuardCallback(record_dir="own")
    spoil_one_gradient(model.policy.log_std)
    model.learn(64, CallbackList([own]))
    assert (own.stats()["skipped"], files(), len(files("own"))) == (1, [], 1)


def test_an_evaluation_on_other_actions_runs_as_it_would_and_hears_of_cuts():
    wide = gym.spaces.Box(-2, 2, (2,))
    broken = DummyVecEnv([lambda: Scripted({t: bad() for t in (3, 4, 5)}, action_space=wide)])
    with said() as messages:
        scoring = EvalCallback(broken, eval_freq=32, n_eval_episodes=1, verbose=0)
        PPO("MlpPolicy", Scripted(), n_steps=64, n_epochs=1).learn(64, scoring)
    assert any("cut an evaluation episode short" in message for message in messages)


class Agent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.log_std = torch.nn.Linear(3, 1), torch.nn.Parameter(torch.zeros(1))

    def forward(self):
        return self.body(torch.ones(3)).sum() - self.log_std.sum()


def train(optimizer, agent, steps=3, step=None):
    for _ in range(steps):
        optimizer.zero_grad()
        agent().backward()
        (step or optimizer.step)()


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_optimizer_is_guarded_with_the_names_that_the_script_has(is_compiled):
    every.clear()
    env, agent = Scripted(), Agent()
    episode(env)
    optimizer = torch.optim.Adam(agent.parameters())
    spoil_one_gradient(agent.body.bias)
    step = torch.compile(optimizer.step, backend="eager") if is_compiled else None
    with said() as messages:
        train(optimizer, agent, step=step)
    assert all(one.isfinite().all() for one in agent.parameters())
    assert "body.bias is NaN" in messages[0] and "finite for all 10 steps" in messages[0]
    assert "Guarded learners: Adam of agent." in summary()
    torch.save([optimizer, optimizer.state_dict(), agent], saved := io.BytesIO())
    assert b"nanguard" not in saved.getvalue() + pickle.dumps(optimizer)


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_overflow_at_the_first_step_is_no_fault(fused):
    agent, scaler = Agent(), torch.amp.GradScaler("cpu", init_scale=2.0**126)
    optimizer = torch.optim.Adam(agent.parameters(), fused=fused)
    with said() as messages:
        for _ in range(8):
            optimizer.zero_grad()
            scaler.scale(8 * agent()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert messages == [] and agent.log_std.item() > 0 and "Adam of agent" in summary()


def test_a_model_that_the_callback_cannot_read_trains_and_is_named():
    class Own(PPO):
        def _update_learning_rate(self, optimizers):
            pass

    model = Own("MlpPolicy", Scripted(), n_steps=64)
    model.lr_schedule = None
    spoil_one_gradient(model.policy.log_std)
    model.learn(64)
    assert "Not guarded: Own, but for its optimizers." in summary() and "skipped: 1" in summary()


def test_the_very_first_step_is_guarded():
    weight = torch.nn.Parameter(torch.ones(1))
    train(torch.optim.SGD([weight]), lambda: (weight * NAN).sum(), 1)
    assert weight.grad.isnan().all()  # for a script that logs it
    assert weight.item() == 1 and "the gradient of weight is NaN" in incidents()[0].fault.detail


@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_scripts_own_guard_of_an_optimizer_decides_alone(earlier_steps):
    give(max_skips=1)
    optimizer = torch.optim.Adam((agent := Agent()).parameters())
    train(optimizer, agent, earlier_steps)
    watch = guard_optimizer(optimizer, agent)
    spoil_one_gradient(agent.body.bias)
    train(optimizer, agent)
    assert watch.stats()["skipped"] == len(files()) == 1


def test_max_log_std_holds_or_is_said_to_have_had_no_effect():
    give(max_log_std=0.5)
    critic = torch.nn.Linear(3, 1)
    train(torch.optim.SGD(critic.parameters()), lambda: critic(torch.ones(3)).sum())
    assert "--max-log-std had no effect" in summary()
    train(torch.optim.SGD((agent := Agent()).parameters(), lr=1), agent)
    assert agent.log_std.item() == 0.5 and "no effect" not in summary()


def test_the_rewards_that_her_asks_for_are_checked():
    class Reach(Scripted):
        def compute_reward(self, achieved, desired, info):
            with np.errstate(divide="ignore"):
                return -np.log(np.linalg.norm(achieved - desired, axis=-1))

    space = gym.spaces.Dict(observation=FREE, achieved_goal=FREE, desired_goal=FREE)
    envs = DummyVecEnv([lambda: Reach({}, space, good=dict.fromkeys(space, np.ones(3, "f")))])
    envs.reset()
    goals = np.eye(2), np.float64([[1, 0], [1, 1]])
    assert envs.env_method("compute_reward", *goals, [{}, {}])[0].tolist() == [0, 0]
    assert ng.stats(envs)["by_field"] == {"compute_reward": 1}


@pytest.mark.parametrize("steps_before", [0, 2])
def test_an_update_that_a_cuda_graph_captures_runs_unguarded(monkeypatch, steps_before):
    weight = torch.nn.Parameter(torch.ones(2))
    weight.grad, optimizer = torch.ones(2), torch.optim.SGD([weight], 1.0)
    for _ in range(steps_before):
        optimizer.step()
    monkeypatch.setattr(torch.Tensor, "is_cuda", True, raising=False)
    monkeypatch.setattr(torch.Tensor, "item", None, raising=False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    optimizer.step()
    assert weight.tolist() == [-steps_before] * 2 and "A CUDA graph runs no Python" in summary()
