import gymnasium as gym
import pytest

import nanguard_env as ng

from .helpers import Scripted, bad, episode, files


def test_make_spec_and_make_vec_agree():
    env_id = ng.register("Pendulum-v1")
    assert env_id == ng.register("Pendulum-v1") == "nanguard/Pendulum-v1"
    env = gym.make(env_id, g=3.0, max_episode_steps=900)
    again = gym.make(env.spec)
    assert (str(again), again.unwrapped.g, len(episode(again))) == (str(env), 3.0, 900)
    assert env.spec.to_json() and gym.spec(env_id).to_json()
    assert gym.make_vec(env_id, 2).single_action_space == gym.spaces.Box(-1, 1, (1,))


def test_an_env_with_a_vector_entry_point():
    vector = gym.make_vec(ng.register("CartPole-v1"), 2)
    assert ng.stats(vector)["steps"] == 0


def test_other_options_need_another_id():
    ng.register("Acrobot-v1")
    with pytest.raises(ValueError, match="id="):
        ng.register("Acrobot-v1", on_fault="raise")
    assert ng.register("Acrobot-v1", id="Strict-v0", on_fault="raise") == "Strict-v0"


def test_a_wrong_field_fails_at_registration():
    with pytest.raises(ValueError, match="Valid fields"):
        ng.register("MountainCar-v0", fill={"lidar": {"nan": 0}})
    assert "nanguard/MountainCar-v0" not in gym.registry


def wrapped():
    return gym.wrappers.ClipAction(Scripted({2: bad()}))


def test_a_namespaced_id_whose_entry_point_wraps_its_env():
    gym.register("Lab/Wrapped-v0", f"{__name__}:wrapped")
    assert ng.register("Lab/Wrapped-v0") == "nanguard/Lab-Wrapped-v0"
    episode(gym.make(gym.make("nanguard/Lab-Wrapped-v0").spec))
    assert ng.replay(files()[0]).reproduced


def test_a_class_is_no_id():
    with pytest.raises(TypeError, match="takes an id"):
        ng.register(gym.Env)
