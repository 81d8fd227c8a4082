"""Real mjlab on the CPU. It needs the extra `simulators`, in a venv of its own."""

import copy
import dataclasses

import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from tensordict import TensorDict

import nanguard_env as ng

from ..helpers import incidents, said
from ..test_docs import snippets

TASK, SIZE = "Mjlab-Cartpole-Balance", 8


class Exploding(ManagerBasedRlEnv):
    """`faults[step]` is the row in whose physics that step puts a NaN."""

    def __init__(self, faults, change=lambda cfg: None):
        cfg = load_env_cfg(TASK)
        cfg.scene.num_envs, cfg.seed, self.faults = SIZE, 0, faults
        change(cfg)
        super().__init__(cfg, "cpu")

    def step(self, action):
        if (row := self.faults.get(self.common_step_counter + 1)) is not None:
            self.sim.data.qvel[:].numpy()[row, 0] = torch.nan  # unseen by torch, as in Warp
        return super().step(action)


def train_cfg():
    cfg = dataclasses.asdict(load_rl_cfg(TASK)) | {"logger": "tensorboard"}
    for model in (cfg["actor"], cfg["critic"]):  # as mjlab's own runner does
        for unused in ("cnn_cfg", "rnn_type", "rnn_hidden_dim", "rnn_num_layers"):
            del model[unused]
    return cfg


def play(env, steps):
    env.reset(seed=0)
    return [copy.deepcopy(env.step(torch.full((SIZE, 1), 1.5))[:4]) for _ in range(steps)]


def test_ppo_dies_of_a_nan_in_the_physics_bare_and_trains_guarded():
    faults = {10: 3, 40: 5, 41: 0, 70: 3}

    def runner(env):
        return MjlabOnPolicyRunner(env, train_cfg())

    with pytest.raises(ValueError, match="contains NaN"):
        runner(RslRlVecEnvWrapper(Exploding(faults))).learn(3)

    env = ng.guard(RslRlVecEnvWrapper(bare := Exploding(faults)))
    assert isinstance(env.get_observations(), TensorDict)
    with said() as messages:
        (trained := runner(env)).learn(3, init_at_random_ep_len=True)
    assert all(weights.isfinite().all() for weights in trained.alg.actor.parameters())
    assert bare.sim.data.qvel[:].isfinite().all()
    assert (ng.stats(env)["cut"], ng.stats(env)["steps"]) == (4, 3 * 32 * SIZE)
    first = incidents()[0]
    assert (first.sub_env, first.fault.term, len(first.recent)) == (3, "cart_pos", 11)
    assert first.origin.kind == "data"
    assert any("such as a physics engine" in message for message in messages)


def test_the_recipe():
    env = RslRlVecEnvWrapper(Exploding({10: 3}))
    names = {"env": env, "train_cfg": train_cfg(), "iterations": 2}
    exec(snippets("docs/simulators.md")[0], names)
    assert all(weights.isfinite().all() for weights in names["models"].parameters())
    assert ng.stats(names["env"])["cut"] == 1


@pytest.mark.parametrize("has_time_out", [True, False])
def test_the_other_rows_go_on_bit_for_bit(has_time_out):
    def change(cfg):
        cfg.terminations = cfg.terminations if has_time_out else {}

    ours, theirs = play(ng.guard(Exploding({3: 2}, change)), 12), play(Exploding({}, change), 12)
    others = torch.arange(SIZE) != 2
    for own, other in zip(ours, theirs, strict=True):
        assert own[0]["actor"].isfinite().all()
        assert torch.equal(own[0]["actor"][others], other[0]["actor"][others])
        assert torch.equal(own[1][others], other[1][others])
    assert [at for at, step in enumerate(ours, 1) if step[3].any()] == [6 if has_time_out else 7]


def test_a_term_that_makes_a_nan_is_traced_to_its_line():
    def tilt(env):
        is_off = torch.arange(SIZE) == (1 if env.common_step_counter % 5 == 4 else -1)
        return torch.acos(torch.where(is_off, 1.0000002, 0.5))[:, None]

    def change(cfg):
        terms = cfg.observations["actor"].terms
        terms["tilt"] = type(terms["cart_pos"])(func=tilt)

    play(ng.guard(Exploding({}, change)), 15)
    incident = incidents()[0]
    assert (incident.fault.term, incident.origin.operation) == ("tilt", "acos")
    assert incident.origin.file == __file__


def test_check_takes_it():
    assert ng.check(lambda: Exploding({}), max_steps=60, max_seconds=100).ok
