"""Each inside of Gymnasium that we use. If an upgrade breaks one, mend libraries/gymnasium.py."""

from pathlib import Path
from re import fullmatch

import gymnasium as gym
import pytest

from nanguard_env.libraries import gymnasium as insides

from ..helpers import Scripted


def test_a_wrapper_keeps_its_arguments():
    env = gym.wrappers.ClipReward(Scripted(), min_reward=-2, max_reward=3)
    assert insides.saved_arguments(env) == {"min_reward": -2, "max_reward": 3}


def test_an_env_keeps_its_arguments():
    env = Scripted()
    assert insides.saved_arguments(env) is None
    gym.utils.EzPickle.__init__(env, 1, size=2)
    assert (insides.saved_positions(env), insides.saved_arguments(env)) == ((1,), {"size": 2})


def test_a_time_limit_keeps_its_limit():
    assert insides.step_limit(gym.wrappers.TimeLimit(Scripted(), 7)) == 7


@pytest.mark.parametrize("holder", [Scripted(), gym.spaces.Discrete(2)])
def test_a_generator_is_made_when_it_is_first_read(holder):
    assert vars(holder).get(insides.GENERATOR) is None
    assert holder.np_random is vars(holder)[insides.GENERATOR]


def test_all_that_gymnasium_adds_to_an_env_and_a_wrapper_is_known():
    env = gym.Env()
    gym.utils.EzPickle.__init__(env)
    env.reset(seed=0)
    wrapper = gym.Wrapper(env)
    gym.utils.RecordConstructorArgs.__init__(wrapper)
    others = {
        name for name in vars(env) | vars(wrapper) if not fullmatch(insides.BOOKKEEPING, name)
    }
    assert others == {"env", "_action_space", "_observation_space"}


def test_mujocos_renderer_is_where_we_look_for_it():
    path = Path(gym.__file__).parents[1].joinpath(*insides.RENDERER.split(".")).with_suffix(".py")
    assert "class MujocoRenderer" in path.read_text(encoding="utf-8")


def test_an_info_goes_into_its_row():
    infos = {}
    insides.add_info(infos, {"level": 7}, 1, 3)
    assert (infos["level"].tolist(), infos["_level"].tolist()) == ([0, 7, 0], [False, True, False])


def test_a_batch_of_workers_says_when_it_waits():
    batch = gym.vector.AsyncVectorEnv([Scripted])
    batch.reset_async()
    assert insides.is_waiting(batch)
    batch.reset_wait()
    assert not insides.is_waiting(batch)
    batch.close()


@pytest.mark.parametrize(
    ("kind", "reset_next"),
    [
        (gym.vector.SyncVectorEnv, insides.mark_as_ended),
        (gym.vector.AsyncVectorEnv, insides.divert_next_step),
    ],
)
def test_a_row_is_reset_by_the_next_step_and_by_no_other(kind, reset_next):
    batch = kind([Scripted] * 2)
    batch.reset()
    actions = batch.action_space.sample()
    batch.step(actions)
    reset_next(batch, [1])
    assert [batch.step(actions)[0][:, 0].tolist() for _ in range(2)] == [[2, 0], [3, 1]]
    batch.close()
