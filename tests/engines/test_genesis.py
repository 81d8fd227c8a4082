"""Real Genesis on the CPU. It needs the extra `engines`, in a venv of its own."""

import genesis as gs
import pytest
import torch

import nanguard_env as ng

from ..helpers import incidents, said

SIZE = 4


@pytest.fixture(scope="module")
def world():
    gs.init(backend=gs.cpu, logging_level="error", seed=0)
    # Contacts would take minutes to compile.
    free = gs.options.RigidOptions(enable_collision=False, disable_constraint=True)
    scene = gs.Scene(sim_options=gs.options.SimOptions(dt=0.01, substeps=2), rigid_options=free)
    ball = scene.add_entity(gs.morphs.Sphere(radius=0.1, pos=(0, 0, 0.11)))
    scene.build(n_envs=SIZE)
    return scene, ball


class Balls:
    """An rsl_rl env. `faults[call]` is the row that gets a force of NaN."""

    num_envs, num_actions, max_episode_length = SIZE, 1, 30

    def __init__(self, world, faults, decimation=1):
        self.scene, self.ball = world
        self.faults, self.decimation, self.calls = faults, decimation, 0
        self.scene.reset()
        self.ball.set_friction_ratio(torch.full((SIZE, 1), 0.5))
        self.episode_length_buf = torch.arange(SIZE)

    def get_observations(self):
        return {"policy": self.ball.get_pos()}

    def step(self, actions):
        self.calls += 1
        force = actions.clone()
        force[self.faults.get(self.calls, [])] = torch.nan
        self.ball.control_dofs_force(force, [0])
        for _ in range(self.decimation):
            self.scene.step()
        self.episode_length_buf += 1
        done = self.episode_length_buf > self.max_episode_length
        if done.any():  # as its drones do, with no call that clears a row's flag
            rows = done.nonzero()[:, 0]
            self.ball.set_pos(torch.tensor([0, 0, 0.11]), envs_idx=rows)
            self.episode_length_buf[rows] = 0
        return self.get_observations(), self.ball.get_pos()[:, 0], done, {"time_outs": done}


def play(env, steps=20):
    env.get_observations()
    results = (env.step(torch.ones(SIZE, 1)) for _ in range(steps))
    return [(seen["policy"].clone(), paid.clone(), done) for seen, paid, done, _ in results]


@pytest.mark.parametrize("decimation", [1, 8])
def test_a_row_that_diverges_kills_the_scene_bare_and_is_cut_guarded(world, decimation):
    with pytest.raises(gs.GenesisException, match="nan"):
        play(Balls(world, {3: 2}, decimation))
    healthy = play(Balls(world, {}, decimation))

    with said() as messages:
        env = ng.guard(Balls(world, {3: 2}, decimation), fault_reward=-7)
        steps = play(env)
    assert [at for at, (*_, done) in enumerate(steps, 1) if done[2]] == [5]
    assert [float(paid[2]) for _, paid, _ in steps[2:5]] == [-7] * 3
    for own, other in zip(steps, healthy, strict=True):
        assert own[0].isfinite().all() and torch.equal(own[0][[0, 1, 3]], other[0][[0, 1, 3]])
    assert steps[-1][0][2, 0] > 0  # it moves again
    assert env.scene.rigid_solver.get_geoms_friction_ratio()[:, -1].tolist() == [0.5] * SIZE
    (incident,) = incidents()
    assert (incident.kind, incident.sub_env, incident.step) == ("simulator", 2, 3)
    assert "Please decrease Rigid simulation timestep" in messages[0]
    assert (ng.stats(env)["faults"], "check_errno" in vars(env.scene.rigid_solver)) == (1, False)


def test_a_healthy_scene_is_left_alone(world):
    bare = play(Balls(world, {}), 40)
    torch.testing.assert_close(play(ng.guard(Balls(world, {})), 40), bare, rtol=0, atol=0)
    assert incidents() == []
