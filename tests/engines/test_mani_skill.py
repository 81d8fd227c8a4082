"""ManiSkill's real ManiSkillVectorEnv. Its batches need a GPU, so the env beneath is our own."""

import gymnasium as gym
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector.utils import batch_space
from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

import nanguard_env as ng

from ..helpers import said

SIZE, LENGTH = 4, 10


class Cubes(gym.Env):
    """With the rules of ManiSkill's BaseEnv. `faults[call]` is a row that turns NaN."""

    num_envs, device = SIZE, torch.device("cpu")
    single_observation_space = single_action_space = Box(-1, 1, (2,))
    observation_space = action_space = batch_space(single_action_space, SIZE)

    def __init__(self, faults, reconfiguration_freq=0):
        self.faults, self.reconfiguration_freq, self.calls = faults, reconfiguration_freq, 0
        self.metadata = {}
        self.x, self.elapsed_steps = torch.zeros(SIZE, 2), torch.zeros(SIZE, dtype=torch.int32)

    def reset(self, *, seed=None, options=None):
        rows = (options or {}).get("env_idx", torch.arange(SIZE))
        if self.reconfiguration_freq and len(rows) < SIZE:
            raise RuntimeError("This scene is rebuilt at each reset, so all rows must take part.")
        self.x[rows], self.elapsed_steps[rows] = 0, 0
        return self.x.clone(), {}

    def step(self, actions):
        self.calls += 1
        self.x += 1 / 64
        self.x[self.faults.get(self.calls, [])] = torch.nan
        self.elapsed_steps += 1
        never = torch.zeros(SIZE, dtype=torch.bool)
        info = {"success": never.clone()}
        return self.x.clone(), torch.ones(SIZE), never, self.elapsed_steps >= LENGTH, info


def play(faults, steps, reconfiguration_freq=0, **settings):
    bare = ManiSkillVectorEnv(Cubes(faults, reconfiguration_freq), record_metrics=True, **settings)
    env = ng.guard(bare)
    env.reset()
    results = [env.step(torch.zeros(SIZE, 2)) for _ in range(steps)]
    assert all(seen.isfinite().all() for seen, *_ in results)
    return env, results


def endings(results):
    return {
        at: one[3].nonzero()[:, 0].tolist() for at, one in enumerate(results, 1) if one[3].any()
    }


@pytest.mark.parametrize("frequency", [0, 1])
def test_rows_that_end_together_go_on_doing_so(frequency):
    with said() as messages:
        env, results = play({3: 1}, 25, frequency, ignore_terminations=True)
    assert endings(results) == {10: [0, 1, 2, 3], 20: [0, 1, 2, 3]}
    assert [float(paid[1]) for _, paid, *_ in results[:12]] == [1] * 2 + [0] * 8 + [1] * 2
    assert results[9][4]["final_observation"].isfinite().all()
    assert (ng.stats(env)["by_kind"], ng.stats(env)["cut"]) == ({"nan": 3}, 1)
    assert "raised" not in str(messages)


def test_a_fault_in_every_row_restarts_them_all():
    _, results = play({3: slice(None)}, 8, 1, ignore_terminations=True)
    assert endings(results) == {5: [0, 1, 2, 3]}


def test_and_a_bad_reset_of_one_of_them_is_tried_again_for_all(monkeypatch):
    def reset(self, original=Cubes.reset, **keywords):
        seen, info = original(self, **keywords)
        self.resets = getattr(self, "resets", 0) + 1
        seen[2] = torch.nan if self.resets == 2 else 0
        return seen, info

    monkeypatch.setattr(Cubes, "reset", reset)
    env, _ = play({3: slice(None)}, 8, 1, ignore_terminations=True)
    assert (ng.stats(env)["retried"], env.unwrapped.resets) == (1, 3)


@pytest.mark.parametrize(("faults", "ended"), [({3: 1}, [1]), ({3: 1, 13: 2}, [1, 2])], ids=str)
def test_a_cut_tells_its_ending_as_the_baselines_expect(faults, ended):
    """In the second case, row 1 ends of itself in the step that cuts row 2."""
    _, results = play(faults, max(faults) + 2)
    infos = results[-1][4]
    assert "final_info" in infos
    has_ended = infos["_final_info"]
    assert has_ended.nonzero()[:, 0].tolist() == ended
    assert torch.equal(has_ended, infos["_final_observation"])
    assert infos["final_info"]["episode"]["episode_len"][has_ended][-1] == 5
    assert infos["final_observation"][has_ended][-1].tolist() == [2 / 64] * 2
