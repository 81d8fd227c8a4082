"""Every rule of the contract, on batches of tensors."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from gymnasium.vector.utils import concatenate, create_empty_array

import nanguard_env as ng

from ...contract import OneAgentContract, second_row
from ...helpers import NAN, Scripted


def tensors(value):
    if isinstance(value, dict):
        return {key: tensors(part) for key, part in value.items()}
    return torch.tensor(value)


def arrays(value):
    if isinstance(value, dict):
        return {key: arrays(part) for key, part in value.items()}
    assert isinstance(value, torch.Tensor)
    return value.numpy()


class InTorch(gym.vector.SyncVectorEnv):
    """It takes and returns only tensors, and stacks its final observations."""

    reward_dtype = None

    def __init__(self, makers):
        super().__init__(makers, autoreset_mode="SameStep")

    def reset(self, *, seed=None, options=None):
        observations, infos = super().reset(seed=seed, options=options)
        return tensors(observations), self._masks(infos)

    def step(self, actions):
        observations, rewards, terminated, truncated, infos = super().step(arrays(actions))
        told = self._masks(infos)
        if "final_obs" in infos:
            space, known = self.single_observation_space, infos["final_obs"][infos["_final_obs"]]
            rows = [known[0] if one is None else one for one in infos["final_obs"]]
            told["final_obs"] = tensors(concatenate(space, rows, create_empty_array(space, 2)))
        if self.reward_dtype:
            rewards = rewards.clip(0).astype(self.reward_dtype)
        return *map(tensors, (observations, rewards, terminated, truncated)), told

    def restart(self, rows):
        assert isinstance(rows, torch.Tensor)
        return self.reset(options={"reset_mask": np.isin([0, 1], rows)})

    def _masks(self, infos):
        if "action_mask" not in infos:
            return {}
        masks = np.where(infos["_action_mask"][:, None], infos["action_mask"], 1)
        return {"action_mask": tensors(masks)}


class TestVectorEnvOfTensors(OneAgentContract):
    is_batch, sees_flags, who = True, False, (None, 1)

    def make(self, script=None, **settings):
        return InTorch([lambda: Scripted(**settings), lambda: Scripted(script, **settings)])

    def guard(self, env, **options):
        return ng.guard(env, restart=env.restart, **options)

    def over_guards(self, script, **options):
        members = [Scripted, lambda: ng.guard(Scripted(script), observation_bounds="keep")]
        return self.guard(InTorch(members), **options)

    def paying_in(self, env, dtype):
        env.reward_dtype = dtype
        return env

    def member(self, env):
        return env.envs[1]

    def step(self, env, action):
        actions = torch.tensor(np.stack([np.zeros_like(action), action]))
        observations, rewards, terminated, truncated, infos = env.step(actions)
        note = infos.get("nanguard")
        note = note and {key: values[1] for key, values in note.items()}
        ended = bool(arrays(terminated)[1] or arrays(truncated)[1])
        observation = second_row(arrays(infos["final_obs"] if ended else observations))
        return observation, arrays(rewards)[1], ended, note

    def test_a_bad_action_never_reaches_the_env(self):
        with pytest.raises(ng.NanGuardError, match=r"policy sent NaN in action\[0\]"):
            self.play({}, 1, action=np.float32([NAN, 0.5]))
        assert [action.tolist() for action in self.member(self.bare).received] == [[0, 0.5]]


class AsSimulator:
    """The same batch, behind the interface of a manager-based env."""

    is_vector_env, num_envs = True, 2

    def __init__(self, batch):
        self._batch, self.envs, self.step = batch, batch.envs, batch.step
        self.single_observation_space = batch.single_observation_space
        self.single_action_space = batch.single_action_space

    def reset(self, *, seed=None, env_ids=None, options=None):
        return self._batch.reset(seed=seed) if env_ids is None else self._batch.restart(env_ids)

    def __getattr__(self, name):
        if name == "action_masks" and hasattr(self.envs[0], name):
            return lambda: self._batch.call(name)
        raise AttributeError(name)


class TestSimulator(TestVectorEnvOfTensors):
    # A simulator has no sub-envs that could hold an MjData, or a guard.
    test_mujocos_alarm_ends_the_episode = None
    test_a_guard_over_guarded_members_counts_their_faults_and_each_step_once = None

    def make(self, script=None, **settings):
        return AsSimulator(super().make(script, **settings))

    def guard(self, env, **options):
        return ng.guard(env, **options)

    def paying_in(self, env, dtype):
        super().paying_in(env._batch, dtype)
        return env

    def test_actions_are_rescaled_and_the_callers_array_is_kept(self):
        self.play({}, 1, {"action_space": Box(-100, 100, (2,))}, np.float32([-1, 3]))
        assert self.member(self.bare).received[0].tolist() == [-1, 3]
        self.play({}, 1, {}, np.float32([-1, 3]), action_bounds=(10, 20))
        assert self.member(self.bare).received[0].tolist() == [10, 20]
        assert self.env.single_action_space == Box(-1, 1, (2,))
