"""Real mjlab on the CPU. It needs the extra `simulators`, in a venv of its own."""

import copy
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from mjlab.envs import ManagerBasedRlEnv
from mjlab.managers import EventTermCfg
from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg
from tensordict import TensorDict

import nanguard_env as ng

from ..helpers import incidents, nanguard, said
from ..rsl_rl_runs import train_guarded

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


def test_rsl_rls_own_runner_with_both_guards():
    runner, models = train_guarded(RslRlVecEnvWrapper(Exploding({10: 3})), train_cfg(), 2)
    assert all(weights.isfinite().all() for weights in models.parameters())
    assert ng.stats(runner.env)["cut"] == 1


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


def test_the_env_logs_our_time_out_as_a_failure():
    flags = []

    def note(env, env_ids):
        manager = env.termination_manager
        flags.append((bool(manager.time_outs[2]), bool(manager.terminated[2])))

    def change(cfg):
        cfg.events["note"] = EventTermCfg(func=note, mode="reset")

    *_, terminated, truncated = play(ng.guard(Exploding({3: 2}, change)), 6)[-1]
    assert (flags[-1], bool(terminated[2]), bool(truncated[2])) == ((False, True), False, True)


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


PLUGIN = """
import torch
from mjlab.managers import EventTermCfg
from mjlab.tasks.registry import load_env_cfg, load_rl_cfg, register_mjlab_task

def blow_up(env, env_ids):
    env.sim.data.qvel[:].numpy()[3, 0] = torch.nan

cfg = load_env_cfg("Mjlab-Cartpole-Balance")
cfg.events["blow_up"] = EventTermCfg(
    func=blow_up, mode="interval", interval_range_s=(1.0, 1.0), is_global_time=True
)
register_mjlab_task("Exploding", cfg, cfg, load_rl_cfg("Mjlab-Cartpole-Balance"))
"""


def test_mjlabs_own_command_dies_bare_and_trains_under_nanguard_run(monkeypatch):
    """The task comes from a package's entry point, as people's own tasks do."""
    Path("exploding.py").write_text(PLUGIN)
    (package := Path("exploding-1.dist-info")).mkdir()
    (package / "METADATA").write_text("Name: exploding\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[mjlab.tasks]\nexploding = exploding\n")
    monkeypatch.setenv("PYTHONPATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    command = "train Exploding --env.scene.num-envs 8 --agent.max-iterations 3 --gpu-ids None"
    command = [*command.split(), "--agent.logger", "tensorboard"]

    bare = subprocess.run(command, capture_output=True, text=True)
    assert bare.returncode == 1 and "contains NaN" in bare.stderr, bare.stderr[-3000:]
    guarded = nanguard("run", "--", *command)
    assert guarded.returncode == 0, guarded.stderr[-3000:]
    assert "Guarded envs: ManagerBasedRlEnv.\n  Guarded learners: Adam of" in guarded.stderr
    assert "episodes cut short" in guarded.stderr and incidents()[0].sub_env == 3
    saved = torch.load(max(Path("logs").rglob("model_2.pt")), weights_only=False)
    assert all(weights.isfinite().all() for weights in saved["actor_state_dict"].values())
