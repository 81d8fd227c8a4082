"""Time added to a step, as a ratio to what a peer adds.

The envs do almost nothing, so that the time added is not lost in theirs. Arms take turns, and each
keeps its best round. The whole table is measured in several passes, so that a few slow seconds of
the machine spoil no row. Our arm has all defaults, with recording on.
"""

import itertools
import random
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import ClipAction, RescaleAction
from stable_baselines3.common.vec_env import DummyVecEnv, VecCheckNan, VecEnv

import nanguard_env as ng

PASSES, ROUNDS = 6, 25
RNG = np.random.default_rng(0)


class Idle(gym.Env):
    """Returns one observation, in episodes of 1000 steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self.observation = observation_space.sample()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation, {}

    def step(self, action):
        self.steps += 1
        return self.observation, -0.5, False, self.steps == 1000, {}


class IdleMasked(Idle):
    mask = np.arange(10) > 3

    def action_masks(self):
        return self.mask


class IdleBatch(VecEnv):
    """A natively batched env, in which one sub-env in 1000 ends at each step."""

    def __init__(self, size):
        super().__init__(size, free(17), Box(-0.4, 0.4, (6,)))
        self.observations = RNG.normal(size=(size, 17)).astype(np.float32)
        self.rewards = RNG.normal(size=size).astype(np.float32)
        dones = [(np.arange(size) + at) % 1000 == 0 for at in range(1000)]
        infos = [{"terminal_observation": observation} for observation in self.observations]
        self.endings = itertools.cycle([(done, infos) for done in dones])

    def reset(self):
        return self.observations

    def step_wait(self):
        return self.observations, self.rewards, *next(self.endings)

    def get_attr(self, name, indices=None):
        if name != "render_mode":
            raise AttributeError(name)
        return [None] * self.num_envs

    step_async = close = set_attr = env_method = env_is_wrapped = lambda *arguments: None


class BatchRescale(VecCheckNan):
    """The peer for a batch. Gymnasium's vector wrappers loop in Python, so this is kinder to it."""

    def __init__(self, venv):
        super().__init__(venv, raise_exception=True)
        self.low, self.high = venv.action_space.low, venv.action_space.high

    def step_async(self, actions):
        self._check_val(event="step_async", actions=actions)
        self.venv.step_async(self.low + (np.clip(actions, -1, 1) + 1) * (self.high - self.low) / 2)


class IdleSimulator:
    """An rsl_rl env in torch, in which one sub-env in 1000 ends at each step."""

    num_actions, max_episode_length = 12, 1000

    def __init__(self, size):
        self.num_envs, self.episode_length_buf = size, torch.zeros(size, dtype=torch.long)
        self.observations, self.rewards = {"policy": torch.randn(size, 48)}, torch.randn(size)
        dones = [(torch.arange(size) + at) % 1000 == 0 for at in range(100)]
        self.endings = itertools.cycle([(done.long(), {"time_outs": done}) for done in dones])

    def get_observations(self):
        return self.observations

    reset = get_observations

    def step(self, actions):
        return self.observations, self.rewards, *next(self.endings)


class IsNan:
    """The peer for tensors."""

    def __init__(self, env):
        self.env, self.reset = env, env.reset

    def step(self, actions):
        result = observations, rewards, dones, _ = self.env.step(actions)
        for tensor in (actions, *observations.values(), rewards, dones):
            assert not tensor.isnan().any()
        return result


class ByHand(gym.Wrapper):
    def step(self, action):
        assert np.isfinite(action).all()
        result = self.env.step(action)
        assert np.isfinite(result[0]).all()
        assert np.isfinite(result[1])
        return result


def free(size, dtype=np.float32):
    return Box(-np.inf, np.inf, (size,), dtype)


def rescaled(env):
    is_box = isinstance(env.action_space, Box)
    return ClipAction(RescaleAction(env, -1, 1)) if is_box else env


def actions_for(space, count):
    """As a new policy's, once SB3 has clipped them: a third of the elements are at a bound."""
    if isinstance(space, Discrete):
        return list(RNG.integers(space.n, size=count))
    return list(RNG.normal(size=(count, *space.shape)).clip(-1, 1).astype(np.float32))


def single(env, actions):
    env.reset(seed=0)

    def run():
        for action in actions:
            result = env.step(action)
            if result[2] or result[3]:
                env.reset()

    return run


def vectorised(env, actions):
    env.reset()

    def run():
        for action in actions:
            env.step(action)

    return run


def best_times(arms, rounds):
    best = dict.fromkeys(arms, np.inf)
    for _ in range(rounds):
        for name, run in arms.items():
            start = time.perf_counter()
            run()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


class Case:
    """The arms of one row. `bases` names, for each arm, the one whose time is subtracted."""

    def __init__(self, arms, steps, bases=None):
        self.arms, self.steps, self.bases = arms, steps, bases or {}
        self.best = dict.fromkeys(arms, np.inf)

    def measure(self):
        for arm, seconds in best_times(self.arms, ROUNDS).items():
            self.best[arm] = min(self.best[arm], seconds)

    def added(self, arm):
        """Microseconds a step."""
        return (self.best[arm] - self.best[self.bases.get(arm, "bare")]) / self.steps * 1e6


def one_env(make, steps=1000):
    """VecCheckNan needs a VecEnv, so its share is over a bare one of those."""
    actions = actions_for(make().action_space, steps)
    batched = [np.asarray(action)[None] for action in actions]
    arms = {
        "bare": single(make(), actions),
        "ours": single(ng.guard(make()), actions),
        "by hand": single(ByHand(rescaled(make())), actions if is_flat(make()) else []),
        "bare vec": vectorised(DummyVecEnv([make]), batched),
        "peer": vectorised(VecCheckNan(DummyVecEnv([lambda: rescaled(make())]), True), batched),
    }
    return Case(arms, steps, {"peer": "bare vec"})


def is_flat(env):
    return isinstance(env.observation_space, Box)


def batch(size, steps):
    actions = actions_for(Box(-1, 1, (size, 6)), 8) * (steps // 8)
    wraps = {"bare": lambda env: env, "ours": ng.guard, "peer": BatchRescale}
    return Case({arm: vectorised(w(IdleBatch(size)), actions) for arm, w in wraps.items()}, steps)


def simulator(size, steps, **options):
    actions = list(torch.randn(8, size, 12)) * (steps // 8)
    wraps = {"bare": lambda env: env, "ours": lambda env: ng.guard(env, **options), "peer": IsNan}
    arms = {arm: vectorised(wrap(IdleSimulator(size)), actions) for arm, wrap in wraps.items()}
    return Case(arms, steps)


class Drawing(Idle):
    """Draws from a global generator at each step, as most hand-written envs do."""

    def __init__(self, draw):
        super().__init__(free(17), Box(-2, 2, (6,)))
        self.draw = draw

    def step(self, action):
        self.draw()
        return super().step(action)


def four_drawing(draw, steps=500):
    """Each env must save the generator's state before each step, since the others have moved it."""

    def four(wrap):
        return DummyVecEnv([lambda: wrap(Drawing(draw))] * 4)

    envs = {"bare": four(lambda env: env), "ours": four(ng.guard)}
    envs["peer"] = VecCheckNan(four(rescaled), raise_exception=True)
    actions = actions_for(Box(-1, 1, (4, 6)), steps)
    arms = {arm: vectorised(env, actions) for arm, env in envs.items()}
    best_times(arms, 20)  # until the history is full, as it is for most of a run
    return Case(arms, steps)


def rows():
    """The title, the case, the target and the peer of each."""
    shapes = {  # those of Pendulum, HalfCheetah and Humanoid
        "3x1": (free(3), Box(-2, 2, (1,))),
        "17x6": (free(17, np.float64), Box(-1, 1, (6,))),
        "348x17": (free(348, np.float64), Box(-0.4, 0.4, (17,))),
    }
    cases = {name: one_env(lambda s=s: Idle(*s)) for name, s in shapes.items()}
    for name, case in cases.items():
        yield f"one env, {name}", case, 0.10, "peer"
    for name, case in cases.items():
        yield f"{name}, against three `np.isfinite` asserts", case, 0.6, "by hand"
    lopsided = Box(np.float32([0.1, -3.3, 0, 7, -1, 0.01]), np.float32([0.7, 9.1, 1, 8, 0, 99]))
    yield "17x6 with lopsided bounds", one_env(lambda: Idle(free(17), lopsided)), 0.10, "peer"
    boxes = Dict({f"key{at}": free(8) for at in range(8)})
    yield "a Dict of 8 Boxes", one_env(lambda: Idle(boxes, Box(-2, 2, (6,)))), 0.2, "peer"
    yield "Discrete with a mask", one_env(lambda: IdleMasked(free(17), Discrete(10))), 0.2, "peer"
    image = Box(0, 255, (84, 84, 4), np.uint8)
    yield "84x84x4 uint8 images", one_env(lambda: Idle(image, Discrete(6))), 0.5, "peer"
    yield "a batch of 64", batch(64, 1000), 0.35, "peer"
    yield "a batch of 4,096", batch(4096, 200), 1.0, "peer"
    yield "tensors, 4,096 of 48x12", simulator(4096, 104), 0.45, "peer"
    yield "the same, with `record_dir=None`", simulator(4096, 104, record_dir=None), 0.45, "peer"
    yield "tensors, 256 of 48x12", simulator(256, 200), 1.0, "peer"
    yield "CartPole, resets included", one_env(lambda: gym.make("CartPole-v1")), 0.15, "peer"
    for name, draw in {"np.random": np.random.randn, "random": random.random}.items():
        yield f"four envs that draw from `{name}` at each step", four_drawing(draw), 0.5, "peer"


def main():
    torch.set_num_threads(1)
    table = list(rows())
    for case in list(dict.fromkeys(row[1] for row in table)) * PASSES:
        case.measure()
    print("| case | ours, µs | peer, µs | ratio | target |\n|---|---|---|---|---|")
    for title, case, target, peer in table:
        ours, theirs = case.added("ours"), case.added(peer)
        ratio = f"{ours / theirs:.3f}{' (missed)' if ours / theirs > target else ''}"
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {ratio} | {target} |")
