"""Real gymnax, EnvPool and VMAS."""

from pathlib import Path

import envpool
import gymnasium as gym
import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import vmas
from gymnax.wrappers.gym import GymnaxToVectorGymWrapper

import nanguard_env as ng

from ..helpers import files, incidents, nanguard, python


def pendulums():
    return GymnaxToVectorGymWrapper(gymnax.make("Pendulum-v1")[0], 4, seed=0)


def spin(envs, speed):
    state = envs.env_state
    envs.env_state = state.replace(theta_dot=state.theta_dot.at[2].set(speed))


def test_jax_arrays_stay_as_they_are_and_actions_are_rescaled():
    env, bare = ng.guard(pendulums()), pendulums()
    env.reset(seed=0), bare.reset(seed=0)
    for _ in range(210):
        ours, theirs = env.step(jnp.full((4, 1), 0.5)), bare.step(jnp.ones((4, 1)))
        for own, other in zip(ours[:4], theirs[:4], strict=True):
            assert isinstance(own, jax.Array)
            np.testing.assert_array_equal(own, other, strict=True)
    assert (files(), ng.stats(env)["steps"], ng.stats(env)["episodes"]) == ([], 840, 8)


def test_a_lasting_fault_in_jax_is_bridged_and_then_needs_restart():
    env = ng.guard(bare := pendulums())
    env.reset(seed=0)
    spin(bare, np.nan)
    for _ in range(2):
        observations, rewards, *_, infos = env.step(env.action_space.sample())
        for array in (observations, rewards, infos["final_observation"]):
            assert isinstance(array, jax.Array)
            assert jnp.isfinite(array).all()
    with pytest.raises(ng.NanGuardError, match=r"sub-env 2.*\n.*Pass restart="):
        env.step(env.action_space.sample())


def test_restart_in_jax():
    bare = pendulums()

    def restart(rows):
        observations, new = bare._env.reset(bare.key, bare.env_params)
        bare.env_state = jax.tree.map(lambda a, b: a.at[rows].set(b[rows]), bare.env_state, new)
        return observations

    env = ng.guard(bare, restart=restart)
    env.reset(seed=0)
    spin(bare, np.nan)
    steps = [env.step(jnp.zeros((4, 1))) for _ in range(6)]
    assert [bool(step[3][2]) for step in steps] == [False, False, True, False, False, False]
    assert all(jnp.isfinite(step[4]["final_observation"]).all() for step in steps)
    assert (ng.stats(env)["faults"], incidents()[0].sub_env) == (3, 2)


def test_check_takes_jax():
    assert ng.check(pendulums, max_steps=100).ok


@pytest.mark.parametrize("wrap", [lambda envs: envs, gym.wrappers.vector.JaxToNumpy])
def test_gymnasiums_own_jax_batch_restarts_one_row(wrap):
    def make():
        return gym.make_vec("phys2d/Pendulum-v0", 4, vectorization_mode="vector_entry_point")

    env, twin = ng.guard(wrap(bare := make()), normalize_actions=False), make()
    env.reset(seed=0), twin.reset(seed=0)
    bare.state = bare.state.at[2].set(np.nan)
    steps, others = [], np.array([0, 1, 3])
    for _ in range(6):
        steps.append(env.step(np.ones((4, 1), np.float32)))
        np.testing.assert_array_equal(steps[-1][0][others], twin.step(jnp.ones((4, 1)))[0][others])
    assert [bool(step[3][2]) for step in steps] == [False, False, True, False, False, False]
    assert jnp.isfinite(bare.state).all() and ng.stats(env)["faults"] == 3


def pool(**settings):
    return envpool.make_gymnasium("CartPole-v1", num_envs=4, seed=0, **settings)


def test_envpool_restarts_one_row():
    """Row 1 is pushed one way, until its cart is faster than max_magnitude allows."""
    env, bare = ng.guard(pool(), max_magnitude={"observation": 1.0}), pool()
    env.reset(), bare.reset()
    steps = []
    for step in range(9):
        actions = np.array([step % 2, 1, step % 2, step % 2])
        steps.append(env.step(actions))
        np.testing.assert_array_equal(steps[-1][0][[0, 2, 3]], bare.step(actions)[0][[0, 2, 3]])
    (cut,) = [at for at, step in enumerate(steps) if step[3][1]]
    assert (np.abs(steps[cut + 1][0][1]).max() < 0.05, steps[cut + 1][1][1]) == (True, 0)
    assert ng.stats(env)["cut"] == 1


def test_envpools_reset_of_some_rows_returns_those_rows():
    env = ng.guard(pool())
    env.reset()
    observations, _ = env.reset(options={"reset_mask": np.array([False, True, False, True])})
    assert (observations.shape, files()) == ((2, 4), [])


def test_what_cannot_be_guarded_is_refused_and_not_blamed():
    batch = vmas.make_env("waterfall", 4, wrapper="gymnasium_vec", terminated_truncated=True)
    refused = {"only some of its rows": pool(batch_size=2), "holds a batch": batch}
    for reason, env in (refused | {"pure function": gymnax.make("Pendulum-v1")[0]}).items():
        with pytest.raises(TypeError, match=reason):
            ng.guard(env)
    assert files() == []


def test_nanguard_run_guards_a_pool():
    source = """
import envpool, numpy as np
pool = envpool.make("Pendulum-v1", env_type="gymnasium", num_envs=2, seed=0)
pool.reset()
print(pool.step(np.ones((2, 1)))[0].tobytes().hex(), flush=True)
print(pool.step(np.full((2, 1), np.nan))[0])
"""
    Path("train.py").write_text(source)
    bare, guarded = python("train.py"), nanguard("run", "train.py")
    assert "nan" in bare.stdout and guarded.stdout.split() == bare.stdout.split()[:1]
    assert "The policy sent NaN" in guarded.stderr and "Guarded envs: Pendulum" in guarded.stderr
