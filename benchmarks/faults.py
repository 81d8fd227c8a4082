"""Faults caught: detected, survived and replayed.

A run is 1,024 steps of SB3 PPO, or MaskablePPO where there is a mask. It survived if it raised
nothing, left the weights finite and played no illegal move. Most faults come in every third
episode, from the second on.
"""

import shutil
import warnings

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from sb3_contrib import MaskablePPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan

import nanguard_env as ng
from examples.runaway_point import RunawayPoint
from nanguard_env.integrations.sb3 import NanGuardCallback
from tests.buggy_envs import PriceTable
from tests.helpers import FREE, INF, NAN, Scripted, bad, files
from tests.integrations.sb3.test_callback import Masked
from tests.learner.learners import is_finite, spoil_gradient

from .hunting import checker_finds, gymnasium_check, sb3_check


def scripted(script, **settings):
    script = {t: {**line, "in_episodes": range(2, 999, 3)} for t, line in script.items()}
    return lambda: Scripted(script, **settings)


def with_actions(low, high):
    return lambda: Scripted(action_space=Box(low, high, (2,)))


class FedBack(Scripted):
    """Its observation grows a thousandfold with each step of every third episode."""

    def _result(self):
        observation, *rest = super()._result()
        return observation + np.float32(1e3 ** (self.t * (self.resets % 3 == 2))), *rest


class Kicked(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("HalfCheetah-v5", max_episode_steps=100))
        self.steps = 0

    def step(self, action):
        self.steps += 1
        self.unwrapped.data.qvel[:] += 1e30 * (self.steps % 300 == 150)
        return self.env.step(action)


ONES, MAX = np.ones(3, np.float32), float(np.finfo(np.float32).max)
KEYED = {"observation_space": Dict(a=FREE, b=FREE), "good": {"a": ONES, "b": ONES}}
CASES = {  # name: (env, settings)
    "unbounded actions": (RunawayPoint, {}),
    "dtype-max action bounds, SAC": (with_actions(-MAX, MAX), {"algorithm": SAC}),
    "reward NaN": (lambda: Masked({5: {"reward": NAN}}), {}),
    "reward inf": (lambda: Masked({5: {"reward": INF}}), {}),
    "reward float64 1e39": (lambda: Masked({5: {"reward": 1e39}}), {}),
    "NaN in a truncated episode's last observation": (lambda: Masked({10: bad()}), {}),
    "reward 1e38": (lambda: Masked({5: {"reward": 1e38}}), {}),
    "all-False mask": (lambda: Masked({5: {"info": {"mask": [0, 0, 0]}}}), {}),
    "a last minibatch of one": (lambda: Masked({}), {"n_steps": 129}),
    "no episode ever ends": (
        lambda: Scripted(length=INF, good=ONES),
        {"steps": 50_176, "n_epochs": 1},
    ),
    "one finite outlier, 1e22, SAC": (scripted({5: bad(1e22)}), {"algorithm": SAC}),
    "one NaN cell in a price table": (PriceTable, {}),
    "one NaN element in 10,000 steps": (
        lambda: Scripted({9000: bad()}, length=10_000, good=ONES),
        {"steps": 10_240, "n_epochs": 1},
    ),
    "NaN in one key of a Dict": (
        scripted({5: {"observation": {"a": ONES, "b": ONES * NAN}}}, **KEYED),
        {},
    ),
    "NaN with `terminated=True`": (scripted({5: {**bad(), "reward": NAN, "terminated": True}}), {}),
    "a lidar's +inf": (scripted({5: bad(INF)}), {}),
    "a fed-back value that grows, finite": (FedBack, {}),
    "a simulator's own exception": (
        scripted({5: {"raises": FloatingPointError("solver")}}),
        {"options": {"recover_from": FloatingPointError}},
    ),
    "MuJoCo's silent reset": (Kicked, {}),
    "a fault in the last of 16 sub-envs": (
        scripted({5: bad()}),
        {"healthy_siblings": 15, "n_steps": 64},
    ),
    "a constant action (low == high), SAC": (with_actions(1, 1), {"algorithm": SAC}),
    "ClipAction's infinite bounds": (lambda: gym.wrappers.ClipAction(Scripted()), {}),
    "a NaN gradient, passed on by clipping": (Scripted, {"spoilt": True}),
}


def train(
    make,
    arm,
    algorithm=None,
    steps=1024,
    options=None,
    healthy_siblings=0,
    spoilt=False,
    **settings,
):
    """Whether the arm spoke up, and whether the run survived."""
    inner, detected = make(), False
    members = [*(Scripted() for _ in range(healthy_siblings)), inner]
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if arm == "guard":
                members = [ng.guard(member, **options or {}) for member in members]
            env = DummyVecEnv([lambda member=member: member for member in members])
            env = VecCheckNan(env, raise_exception=True) if arm == "VecCheckNan" else env
            algorithm = algorithm or (MaskablePPO if isinstance(inner, Masked) else PPO)
            policy = "MultiInputPolicy" if isinstance(env.observation_space, Dict) else "MlpPolicy"
            settings = {} if algorithm is SAC else {"n_steps": 256, **settings}
            model = algorithm(policy, env, seed=0, **settings)
            if spoilt:
                spoil_gradient(next(model.policy.parameters()), [3])
            model.learn(
                200 if algorithm is SAC else steps, NanGuardCallback() if arm == "guard" else None
            )
        survived = is_finite(model.get_parameters()) and not getattr(inner, "illegal_moves", 0)
    except Exception as error:
        detected, survived = (
            isinstance(error, ng.NanGuardError) or str(error).startswith("found "),
            False,
        )
    return detected or any(w.category is ng.NanGuardWarning for w in caught), survived


def main():
    torch.set_num_threads(1)
    print(
        "| fault | no guard | VecCheckNan | `check_env`, either | ours: detected | run | replayed |"
    )
    print("|---|---|---|---|---|---|---|")
    for name, (make, settings) in CASES.items():
        shutil.rmtree("nanguard_incidents", ignore_errors=True)
        bare, peer, ours = (
            train(make, arm, **settings) for arm in ("bare", "VecCheckNan", "guard")
        )
        checked = any(checker_finds(checker, make) for checker in (gymnasium_check, sb3_check))
        outcome = ng.replay(files()[0], make, locate=False).outcome if files() else ""
        cells = [
            "survived" if bare[1] else "broke",
            "detected, stopped" if peer[0] else "missed",
            "detected" if checked else "missed",
            "yes" if ours[0] else "nothing to report" if ours[1] else "missed",
            "survived" if ours[1] else "stopped",
            {"reproduced": "yes", "impossible": "no"}.get(outcome, outcome),
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
