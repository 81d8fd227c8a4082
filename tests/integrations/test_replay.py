"""Replay of real training runs."""

import pytest
import torch

import nanguard_env as ng

from ..helpers import NAN, Scripted, episode, files, nanguard, python
from ..replay.rebuild.test_scripts import everything, run_as_printed, write

TRAIN = """
    import shutil
    import gymnasium as gym, numpy as np, nanguard_env as ng
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.monitor import Monitor
    from stable_baselines3.common.vec_env import SubprocVecEnv

    class Corridor(gym.Env):
        observation_space = gym.spaces.Box(-9, 9, (1,))
        action_space = gym.spaces.Box(-2, 2, (1,))

        def __init__(self, speed):
            self.speed, self.stage = speed, {"width": 50.0}

        def narrow(self, width):
            self.stage["width"] = width

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.x = self.np_random.normal(0, 0.1)
            return np.float32([self.x]), {}

        def step(self, action):
            self.x += self.speed * float(action[0])
            room = np.sqrt(np.float64(self.stage["width"] - abs(self.x)))
            return np.float32([self.x]), room, False, False, {}

    def make_env(rank, speed=0.1):
        def thunk():
            env = Monitor(gym.wrappers.TimeLimit(Corridor(speed), 30), f"logs/{rank}")
            return ng.guard(env, max_history_mb=0.1, fault_budget=None)
        return thunk

    class Curriculum(BaseCallback):
        def _on_step(self):
            if self.n_calls in (700, 1405, 2810):
                self.training_env.env_method("narrow", {700: 20, 1405: 9, 2810: 0.4}[self.n_calls])
            return True

    if __name__ == "__main__":
        shutil.rmtree("logs", ignore_errors=True)
        envs = SubprocVecEnv([make_env(rank, speed=0.15) for rank in range(2)], "spawn")
        model = PPO("MlpPolicy", envs, n_steps=512, n_epochs=1, seed=0, device="cpu")
        try:
            model.learn(6000, callback=Curriculum())
        finally:
            model.save("model")
            envs.close()
"""


@pytest.mark.slow
def test_ppo_with_workers_and_a_curriculum_replays_as_printed_and_no_file_changes():
    write("train.py", TRAIN)
    trained = python("train.py")
    assert trained.returncode == 0, trained.stderr
    before, result = everything(), run_as_printed(trained.stderr)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "room = np.sqrt(" in result.stdout
    together = run_as_printed("Next: nanguard replay nanguard_incidents --env train.py:make_env")
    assert together.returncode == 0, together.stdout + together.stderr
    assert f"{len(files())} of {len(files())} incidents" in together.stdout
    assert everything() == before and {"model.zip", "0.monitor.csv"} < {p.name for p in before}


class TorchNoise(Scripted):
    def __init__(self, own):
        super().__init__(length=300)
        self.generator = torch.Generator() if own else None

    def step(self, action):
        observation, _, *rest = super().step(action)
        noise = float(torch.rand(1, generator=self.generator))
        return observation + noise, NAN if self.t == 250 else 0.0, *rest


@pytest.mark.parametrize("own", [False, True])
def test_draws_from_torch_replay_and_its_generator_is_left_alone(own):
    env = ng.guard(TorchNoise(own))
    torch.rand(3)
    episode(env)
    env.reset()
    for _ in range(250):
        env.step(torch.rand(2).numpy())
    state = torch.get_rng_state()
    assert [ng.replay(path, locate=False).outcome for path in files()] == ["reproduced"] * 2
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.slow
def test_torch_save_leaves_a_model_as_it_was():
    make = "def make():\n    import torch\n    torch.save(1, 'model.pt')\n    return Scripted()"
    write("env.py", "from tests.helpers import Scripted\n", make)
    write("model.pt", "trained")
    before, result = everything(), nanguard("check", "env.py:make", "--max-steps", 50)
    assert (result.returncode, everything()) == (0, before), result.stderr
