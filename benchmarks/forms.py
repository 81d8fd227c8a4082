"""Other forms of a healthy step, each as a ratio to its like.

Both are guarded, with all defaults unless the row names an option. They take turns, and each keeps
its best round. The time of the idle env is part of both.
"""

import tracemalloc

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from pettingzoo import ParallelEnv

import nanguard_env as ng

from .overhead import RNG, Idle, IdleSimulator, best_times, free, single, vectorised

STEPS, ROUNDS = 250, 60
VECTOR = np.ones(17, np.float32)
FILL = {"observation": {"posinf": 10.0}}


class Showing(Idle):
    def __init__(self, observation=VECTOR, space=None, acted=None, reward=0.5, mask=None):
        super().__init__(space or free(len(observation)), acted or Discrete(10))
        self.observation, self.reward = observation, reward
        if mask is not None:
            self.action_masks = lambda: mask

    def step(self, action):
        self.steps += 1
        return self.observation, self.reward, False, self.steps == 1000, {}


class Team(ParallelEnv):
    metadata, seen, acted = {}, free(17), Discrete(10)

    def __init__(self, size):
        self.possible_agents = [f"agent_{at}" for at in range(size)]

    def observation_space(self, agent):
        return self.seen

    def action_space(self, agent):
        return self.acted

    def reset(self, seed=None, options=None):
        self.agents = agents = list(self.possible_agents)
        views, flags = dict.fromkeys(agents, VECTOR), dict.fromkeys(agents, False)
        infos = {agent: {} for agent in agents}
        self.result = views, dict.fromkeys(agents, 0.5), flags, flags, infos
        return views, infos

    def step(self, actions):
        return self.result


def steps(bare, action=1, count=STEPS, **options):
    return single(ng.guard(bare, **options), [action] * count)


def team(size):
    bare = Team(size)
    together = vectorised(ng.guard(bare), [dict.fromkeys(bare.possible_agents, 1)] * STEPS)
    alone = [steps(Showing()) for _ in range(size)]
    return together, lambda: [run() for run in alone]


def masked(action=1, **settings):
    return [steps(Showing(**settings), action, check_masks=checks) for checks in (True, False)]


def observed(mask):
    space = Dict(observations=free(17), action_mask=Box(0, 1, mask.shape, mask.dtype))
    return masked(observation={"observations": VECTOR, "action_mask": mask}, space=space)


def lidar(ray):
    return steps(Showing(np.float32([ray, *[1.0] * 179])), fill=FILL)


def lidars(ray):
    bare = IdleSimulator(4096)
    bare.observations["policy"][7, 3] = ray
    return vectorised(ng.guard(bare, fill=FILL), [torch.zeros(4096, 12)] * 10)


def camera(height, width):
    frame = RNG.integers(256, size=(height, width, 3), dtype=np.uint8)
    return Showing(frame, Box(0, 255, frame.shape, np.uint8))


def rows():
    """The title, its like, the two runs and the target of each."""
    yield "each of 8 agents", "one env", team(8), 2
    yield "each of 2 agents", "one env", team(2), 2
    like = "`check_masks=False`"
    yield "a mask of floats in the observation", like, observed(np.ones(10, np.float32)), 3
    yield "a mask as a list", like, masked(mask=[True] * 10), 3
    parts = masked(np.ones(3, np.int64), acted=MultiDiscrete([3, 3, 3]), mask=np.ones(9, bool))
    yield "a mask for MultiDiscrete", like, parts, 3
    sparse = masked(2000, acted=Discrete(4672), mask=np.arange(4672) == 2000)
    yield "a mask with one move of 4,672", like, sparse, 3
    for name, reward in {"an array": np.float32([0.5]), "`np.bool_`": np.True_}.items():
        yield f"a reward as {name}", "a float", (steps(Showing(reward=reward)), steps(Showing())), 3
    lists = [steps(Showing(one * 50)) for one in ([1, 2.0, True, np.float32(3)], [1.0] * 4)]
    yield "a list of 200 mixed numbers", "one of floats", lists, 3
    like = "nothing to fill"
    yield "a lidar that needs `fill`", like, (lidar(np.inf), lidar(1.0)), 4
    yield "4,096 rows of tensors that need it", like, (lidars(np.inf), lidars(1.0)), 4
    cameras = steps(camera(480, 640), count=40), steps(camera(480, 640), count=40, record_dir=None)
    yield "a 480x640 camera", "`record_dir=None`", cameras, 4.5


def frames_held(steps_taken, **options):
    """The memory of a guard on a 1080p camera, in frames."""
    bare = camera(1080, 1920)
    tracemalloc.start()
    env = ng.guard(bare, **options)
    if steps_taken:
        single(env, [1] * steps_taken)()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return held / bare.observation.nbytes


def main():
    torch.set_num_threads(1)
    print("| case | against | ratio | target |\n|---|---|---|---|")
    for title, like, runs, target in rows():
        best = best_times(dict(enumerate(runs)), ROUNDS)
        print_row(title, like, best[0] / best[1], target)
    print_row("memory for a 1080p camera, once guarded", "one frame", frames_held(0), 4)
    print_row("the same, after 100 steps", "one frame", frames_held(100), 4)


def print_row(title, like, ratio, target):
    print(f"| {title} | {like} | {ratio:.2f}{' (missed)' * (ratio > target)} | {target} |")
