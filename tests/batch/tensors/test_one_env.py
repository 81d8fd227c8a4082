"""One env, or one team, that works in tensors."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import nanguard_env as ng

from ...helpers import FREE, INF, NAN, Scripted, bad, episode, files, said
from ...multi_agent_envs import Pair


class OnGpu(torch.Tensor):
    """NumPy cannot read it."""

    is_cpu = False

    def __array__(self, *args, **kwargs):
        raise TypeError("It must be copied to the host first.")

    def numpy(self, force=False):
        return self.as_subclass(torch.Tensor).numpy(force=True) if force else self.__array__()


KINDS = {
    "on a GPU": lambda value: torch.tensor(value).as_subclass(OnGpu),
    "with a gradient": lambda value: torch.tensor(value, requires_grad=True),
    "in bfloat16": lambda value: torch.tensor(value).bfloat16(),
    "on the CPU": torch.tensor,
}


class InTensors(Scripted):
    def __init__(self, script=None, kind="on a GPU", **settings):
        super().__init__(script, **settings)
        self.kind = kind

    def step(self, action):
        assert torch.is_tensor(action)
        return super().step(action)

    def _result(self):
        observation, reward, *rest = super()._result()
        return KINDS[self.kind](observation), KINDS[self.kind](reward), *rest


@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_one_is_left_alone_and_gets_rescaled_tensors(kind):
    with said() as messages:
        env = ng.guard(bare := InTensors(kind=kind, action_space=Box(0, 4, (2,))))
        steps = episode(env, KINDS[kind]([1.0, 0.0]))
    assert [step[0].tolist() for step in steps] == [[t] * 3 for t in range(1, 11)]
    assert {type(step[0]) for step in steps} == {type(KINDS[kind](0.0))}
    assert (messages, files(), bare.received[0].tolist()) == ([], [], [4, 2])


@pytest.mark.parametrize("kind", KINDS)
def test_its_repairs_are_tensors(kind):
    script = {2: bad(t=2), 4: {"reward": NAN}, 5: bad(INF), 6: {"raises": KeyError()}}
    options = {"fill": {"observation": {"posinf": 9}}, "observation_bounds": (-8, 8)}
    env = ng.guard(InTensors(script, kind), recover_from=KeyError, fault_reward=-2, **options)
    steps = episode(env, KINDS[kind]([0.0, 0.0]))
    assert [step[0].tolist() for step in steps[1::3]] == [[2, 1, 2], [0, 8, 0]]
    assert {step[0].dtype for step in steps} == {KINDS[kind](0.0).dtype}
    assert [steps[at][1].tolist() for at in (3, 5)] == [-2, -2]


def test_its_incident_replays_with_tensors_for_actions():
    episode(ng.guard(InTensors({3: bad()})), KINDS["on a GPU"]([0.0, 0.0]))
    assert ng.replay(files()[0], lambda: InTensors({3: bad()})).reproduced


@pytest.mark.parametrize(("normalizes", "slopes"), [(True, [2, 0]), (False, [1, 0])])
def test_an_action_keeps_its_gradient(normalizes, slopes):
    bare = InTensors(kind="on the CPU", action_space=Box(0, 4, (2,)))
    env = ng.guard(bare, normalize_actions=normalizes)
    env.reset()
    env.step(action := torch.tensor([0.5, 9.0], requires_grad=True))
    bare.received[0].sum().backward()
    assert (action.grad.tolist(), bare.received[0][1].item()) == (slopes, 4)


def test_a_bad_action_on_a_gpu_is_named():
    env = ng.guard(InTensors())
    with pytest.raises(ng.NanGuardError, match=r"policy sent NaN in action\[1\]"):
        episode(env, KINDS["on a GPU"]([0.0, NAN]))


@pytest.mark.parametrize(("kind", "expected"), [("on a GPU", True), ("on the CPU", False)])
def test_an_env_of_arrays_gets_a_tensor_only_if_numpy_could_not_have_read_it(kind, expected):
    episode(ng.guard(bare := Scripted()), KINDS[kind]([0.0, 0.0]))
    assert torch.is_tensor(bare.received[0]) == expected


def test_nor_does_one_whose_observations_a_wrapper_makes_tensors():
    wrapped = gym.wrappers.TransformObservation(bare := Scripted(), torch.as_tensor, FREE)
    episode(ng.guard(wrapped), torch.zeros(2))
    assert type(bare.received[0]) is np.ndarray


def test_a_dict_of_tensors_with_an_empty_mask():
    def view(mask):
        return {"seen": KINDS["on a GPU"]([1.0] * 3), "action_mask": KINDS["on a GPU"](mask)}

    space = Dict(seen=FREE, action_mask=Box(0, 1, (2,)))
    bare = Scripted(
        {2: {"observation": view([0.0, 0.0])}}, space, Discrete(2), good=view([1.0, 0.0])
    )
    observation, *_ = episode(ng.guard(bare), 0)[-1]
    assert torch.equal(observation["action_mask"], torch.ones(2))


def test_an_agent_that_works_in_tensors():
    bare = Pair()
    bare.members["b"] = InTensors({2: bad(t=2)})
    env = ng.guard(bare)
    env.reset()
    actions = {"a": 0, "b": KINDS["on a GPU"]([0.0, 0.0])}
    seen = [env.step(actions)[0]["b"] for _ in range(2)]
    assert all(map(torch.is_tensor, seen))
    np.testing.assert_array_equal([one.tolist() for one in seen], [[1, 1, 1], [2, 1, 2]])
