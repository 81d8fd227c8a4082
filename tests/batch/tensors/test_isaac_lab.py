"""Small envs with the habits of Isaac Lab's, which does not run here."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.vec_env import VecEnv

import nanguard_env as ng
from nanguard_env.batch.tensors.maps import TensorActions
from nanguard_env.options import Options

from ...helpers import said
from .simulators import FREE, Direct, Managed, Rsl, Vector, staggered
from .test_simulators import assert_finite, endings, play, seen


class Factory(Direct):
    """Its reset moves every row, whichever it is given."""

    def restart(self, rows):
        if self.x[rows].numel():
            self.x[:], self.episode_length_buf[rows] = 1.0, 0


class RslWrapper:
    num_envs, num_actions = 4, 2

    def __init__(self, env):
        self.env, self.x, self.get_observations = env, env.x, env.observe

    def step(self, actions):
        observations, rewards, terminated, truncated, extras = self.env.step(actions)
        return observations, rewards, (terminated | truncated).long(), extras


@pytest.mark.parametrize("wrap", [lambda env: env, RslWrapper])
@pytest.mark.parametrize("faults", [{3: 1}, {3: 1, 8: 2}, {25: [0, 3]}], ids=str)
def test_rows_that_may_have_to_end_together_are_never_parted(faults, wrap):
    with said() as messages:
        env = ng.guard(wrap(Factory(faults)), fault_reward=-99)
        ours = play(env, 45)
    theirs, broken = play(wrap(Factory()), 45), np.hstack(list(faults.values())).tolist()
    healthy = [row for row in range(4) if row not in broken]
    assert_finite(ours)
    for own, other in zip(ours, theirs, strict=True):
        assert torch.equal(seen(own)[healthy], seen(other)[healthy])
    assert [endings(ours, row) for row in range(4)] == [[20, 40]] * 4
    first = min(faults)
    assert {float(step[1][broken[0]]) for step in ours[first - 1 : first + 15]} == {-99}
    assert torch.equal(seen(ours[-1]), seen(theirs[-1]))
    assert (ng.stats(env)["faults"], ng.stats(env)["cut"]) == (3 * len(broken), len(broken))
    assert "raised" not in str(messages)


def test_the_guard_says_that_a_row_must_wait():
    with said() as messages:
        play(ng.guard(Factory({3: 1, 9: 2})), 15)
    assert sum(one.startswith("Sub-env 1 needs a restart") for one in messages) == 1


def test_a_fault_in_every_row_restarts_them_all():
    steps = play(ng.guard(Factory({3: slice(None)})), 8)
    assert [endings(steps, row) for row in range(4)] == [[6]] * 4


def test_a_row_that_waits_is_restarted_once_another_has_ended_alone():
    env = ng.guard(bare := Direct({3: 1}))
    steps = play(env, 9)
    bare.restart([3])
    steps += [env.step(torch.zeros(4, 2)) for _ in range(2)]
    assert endings(steps, 1) == [11]


def test_an_rsl_env_whose_rows_have_ended_together_is_not_parted_either():
    assert endings(play(ng.guard(Rsl({23: 1})), 41), 1) == [20, 40]


class Surviving(Direct):
    """It counts a time-out as a success, as it resets a row."""

    def step(self, actions):
        self.x[self.faults.get(self.calls + 1, [])] = torch.nan
        self.calls += 1
        self.episode_length_buf += 1
        self.reset_time_outs = self.time_outs()
        self.reset_terminated = torch.zeros(4, dtype=torch.bool)
        reward = self.reset_time_outs * 100.0
        if self.reset_time_outs.any():
            self._reset_idx(self.reset_time_outs.nonzero()[:, 0])
        return self.observe(), reward, self.reset_terminated, self.reset_time_outs, self.extras

    def _reset_idx(self, rows):
        self.extras["log"] = {"Metrics/success_rate": self.reset_time_outs[rows].float().mean()}
        self.restart(rows)


@pytest.mark.parametrize(("call", "rate"), [(3, 0.0), (16, 0.5)])
def test_our_time_out_is_no_success(call, rate):
    """In the second case, row 0 reaches its limit in the same step."""
    bare = staggered(Surviving)({call: 1})
    _, rewards, terminated, truncated, extras = play(ng.guard(bare), call + 3)[-1]
    assert extras["log"]["Metrics/success_rate"] == rate
    assert (bool(truncated[1]), bool(terminated.any()), float(rewards[1])) == (True, False, 0)
    assert "_reset_idx" not in vars(bare)


def test_nor_is_the_ending_of_a_row_that_has_waited():
    extras = play(ng.guard(Surviving({3: 1})), 20)[-1][-1]
    assert extras["log"]["Metrics/success_rate"] == 0.75


class Sb3VecEnvWrapper(VecEnv):
    unwrapped = property(lambda self: self.env.unwrapped)

    def __init__(self, env):
        self.env = env
        super().__init__(4, FREE, Box(-100, 100, (2,)))

    def reset(self):
        return self.env.reset()[0]["policy"].numpy().copy()

    def step_async(self, actions):
        self.actions = torch.as_tensor(actions)

    def step_wait(self):
        observations, rewards, _, truncated, _ = self.env.step(self.actions)
        infos = [{"TimeLimit.truncated": bool(one)} for one in truncated]
        return observations["policy"].numpy().copy(), rewards.numpy(), truncated.numpy(), infos

    def get_attr(self, name, indices=None):
        return [getattr(self.env, name)] * 4

    close = set_attr = env_method = env_is_wrapped = lambda *arguments: None


def test_a_guard_around_its_sb3_wrapper_restarts_a_row_and_keeps_the_scale():
    with pytest.warns(ng.NanGuardWarning, match=r"Sb3VecEnvWrapper\(nanguard_env.guard\(env\)\)"):
        env = ng.guard(Sb3VecEnvWrapper(bare := Managed({3: 1})))
    env.reset()
    steps = [env.step(np.full((4, 2), 3, np.float32)) for _ in range(8)]
    assert all(np.isfinite(step[0]).all() for step in steps)
    assert [step[2].tolist() for step in steps if step[2].any()] == [[False, True, False, False]]
    assert (bare.received.unique().tolist(), bool(bare.x.isfinite().all())) == ([3], True)


@pytest.mark.parametrize("wrap", [lambda env: env, gym.Wrapper])
def test_a_batch_of_teams_is_refused(wrap):
    class Teams(gym.Env):
        num_envs, possible_agents = 4, ["a"]
        observation_space = action_space = staticmethod(lambda agent: FREE)

    with pytest.raises(TypeError, match="multi_agent_to_single_agent"):
        ng.guard(wrap(Teams()))


def test_the_converter_that_the_refusal_names_is_restarted():
    class Converted(Direct):
        def __init__(self, env):
            self.env, self.num_envs, self.x = env, 4, env.x
            self.reset, self.step = env.reset, env.step
            self.observation_space = self.action_space = env.action_space

    assert endings(play(ng.guard(Converted(staggered(Direct)({3: 1}))), 8), 1) == [6]


def test_actions_may_move_to_another_device():
    """A tensor on the device "meta" mixes with no other, as one on a GPU does not."""
    box = Box(np.float32([0, 1]), np.float32([2, 5]))
    actions = TensorActions(box, Options())
    for device in ("meta", "cpu", "meta", "cpu"):
        sent = torch.ones(4, 2, device=device)
        mapped = actions.map(sent, {(): sent})
        assert mapped.device == sent.device
    assert mapped.tolist() == [[2, 5]] * 4


def test_the_copies_of_actions_follow_them_to_their_device():
    env = ng.guard(Vector())
    play(env, 2)
    screen = env._guard.screen._actions
    for device in ("meta", "cpu"):
        screen.arrays_of(torch.ones(4, 2, device=device))
        assert screen.ring.free.arrays[()].device.type == device
