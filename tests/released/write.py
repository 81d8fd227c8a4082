"""python -m tests.released.write FOLDER: writes the files of a new format version.

Run it once for each version, and never again for that one. Run it in the root of the repository,
so that the files name no other folder.
"""

import contextlib
import io
import itertools
import json
import random
import shutil
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np

import nanguard_env as ng
from nanguard_env.cli.main import main
from nanguard_env.incidents import private_file

from . import envs

ACTION = np.float32([0.25, -0.5])
OPTIONS = {"observation_bounds": (-9, 9), "fault_reward": -3, "recover_from": KeyError}


def shown(path):
    """All that `nanguard show` knows of a file."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(["show", str(path), "--json"])
    return {key: value for key, value in json.loads(output.getvalue()).items() if key != "path"}


def play_one(env, trainer=lambda: None):
    env = ng.guard(env)
    env.reset(seed=1)
    while not ng.stats(env)["faults"]:
        trainer()
        if env.step(ACTION)[3]:
            env.reset()


def play_until_fault(env, actions):
    env = ng.guard(env)
    env.reset(seed=1)
    while not ng.stats(env)["faults"]:
        env.step(actions)


def play_curriculum():
    bare = envs.Drain()
    bare.level = 1e9
    env = ng.guard(bare, max_history_mb=0.05)
    env.reset(seed=1)
    for step in itertools.count():
        *_, truncated, info = env.step(ACTION)
        if "nanguard" in info:
            return
        if truncated:
            bare.level = 2.0 if step == 3999 else bare.level
            env.reset()


def play_with_text():
    env = ng.guard(envs.NamedDrain("fast"))
    env.reset(seed=1, options={"valve": "open"})
    while not ng.stats(env)["faults"]:
        env.step(ACTION)


def train():
    import torch

    from nanguard_env.integrations.torch import guard_optimizer

    torch.manual_seed(0)
    model = torch.nn.Linear(2, 1)
    model.log_std = torch.nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.Adam(model.parameters())
    guard_optimizer(optimizer, model)
    for value in (1.0, 2.0, torch.nan):
        optimizer.zero_grad()
        (model(torch.full((2,), value)) + model.log_std).sum().backward()
        optimizer.step()


RUNS = {
    "one_env": lambda: play_one(gym.wrappers.TimeLimit(envs.Drain(), 7)),
    "global_generators": lambda: play_one(
        envs.GlobalDrain(), trainer=lambda: np.random.rand() + random.random()
    ),
    "dict_space": lambda: play_one(envs.NestedDrain()),
    "parallel_agents": lambda: play_until_fault(
        envs.ParallelDrains(), {"full": ACTION, "low": -ACTION}
    ),
    "turn_based_agents": lambda: play_until_fault(envs.TurnBasedDrains(), ACTION),
    "batch": lambda: play_until_fault(
        gym.vector.SyncVectorEnv([envs.Drain] * 2), np.stack([-ACTION, ACTION])
    ),
    "learner": train,
    "curriculum": play_curriculum,
    "with_private_text": play_with_text,
    "exported": play_with_text,
}


def write(folder):
    for name, run in RUNS.items():
        run()
        (path,) = Path("nanguard_incidents").glob("*.npz")
        if name == "exported":
            main(["export", str(path), str(folder / f"{name}.npz")])
        else:
            shutil.copy(path, folder / f"{name}.npz")
        private = private_file(path)
        if name == "with_private_text":
            shutil.copy(private, folder / f"{private.stem}.private")
        else:
            private.unlink()
        (folder / f"{name}.json").write_text(json.dumps(shown(folder / f"{name}.npz")) + "\n")
        shutil.rmtree(path.parent)
    specs = {
        "guarded_spec": ng.guard("Pendulum-v1", **OPTIONS).spec,
        "registered_spec": gym.spec(ng.register("Pendulum-v1", **OPTIONS)),
    }
    for name, spec in specs.items():
        (folder / f"{name}.json").write_text(spec.to_json() + "\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write(Path(sys.argv[1]).absolute())
