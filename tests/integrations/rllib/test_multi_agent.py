"""A MultiAgentEnv under the guard, alone and in training."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Tuple
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.pre_checks.env import check_multiagent_environments

import nanguard_env as ng
from nanguard_env.integrations.rllib import guard_config

from ...helpers import FREE, INF, ZERO, bad, files, incidents
from ...learner.learners import is_finite
from .envs import MaskedModule, MaskedTeam, Team
from .runs import on_old_stack, ppo, weights

pytestmark = pytest.mark.slow


def team(faults, floor=-1e9, old_stack=False):
    config = ppo(MaskedTeam, faults=faults)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    if old_stack:
        return on_old_stack(config)
    spec = RLModuleSpec(MaskedModule, model_config={"floor": floor})
    return config.rl_module(rl_module_spec=spec)


def illegal_moves(algorithm):
    env = algorithm.env_runner.env.envs[0].unwrapped
    return getattr(env, "env", env).illegal_moves


@pytest.mark.parametrize(
    "config",
    [
        lambda: team(["observation"]),
        lambda: team(["mask"], -INF),
        lambda: team(["reward"], old_stack=True),
    ],
    ids=["NaN observation", "empty mask under -inf masking", "NaN reward on the old stack"],
)
def test_multi_agent_faults_that_crash_bare(build, config):
    algorithm = build(config())
    with pytest.raises(Exception, match=r"Expected parameter logits|contains either `inf`, `nan`"):
        for _ in range(2):
            algorithm.train()


def test_multi_agent_faults_that_are_silent_bare(build):
    algorithm = build(team(["mask", "reward"]))
    assert np.isnan(algorithm.train()["learners"]["shared"]["total_loss"])
    assert illegal_moves(algorithm) > 0


@pytest.mark.parametrize("old_stack", [False, True], ids=["new stack", "old stack"])
def test_multi_agent_faults_are_caught_guarded(build, old_stack):
    faults = ["observation", "mask", "reward"]
    algorithm = build(guard_config(team(faults, -INF, old_stack)))
    counts = [algorithm.train()["nanguard"] for _ in range(2)][-1]
    assert set(counts["by_field"]) == {"observation.observations", "action_mask", "reward"}
    assert (counts["skipped"], is_finite(weights(algorithm))) == (0, True)
    assert old_stack or illegal_moves(algorithm) == 0
    assert {incident.agent for incident in incidents()} == {"b"}
    assert all(ng.replay(path, locate=False).reproduced for path in files())


def test_grouped_agents():
    def make():
        env = Team({2: bad()}, action_space=Box(0, 10, (2,)))
        actions = Tuple([env.action_spaces[agent] for agent in "ab"])
        return env.with_agent_groups({"both": ["a", "b"]}, Tuple([FREE, FREE]), actions)

    env = ng.guard(make())
    check_multiagent_environments(env)
    observations = env.step({"both": (0, ZERO)})[0]
    assert np.isfinite(observations["both"]).all()
    assert env.env.env.members["b"].received[-1].tolist() == [5, 5]
    assert (incidents()[0].agent, incidents()[0].field) == ("both", "observation.1")
    assert ng.replay(files()[0], make).reproduced


def test_a_cut_gives_a_last_observation_to_an_agent_that_was_waiting():
    env = ng.guard(Team({t: bad() for t in range(1, 9)}))
    env.reset()
    for _ in range(3):
        observations, _, _, truncations, _ = env.step({"b": ZERO})
    assert set(observations) == {"a", "b"}
    assert truncations == {"a": True, "b": True, "__all__": True}


def test_a_multi_agent_envs_unwrapped_is_read_and_written_as_it_was_bare():
    bare = Team()
    env = ng.guard(bare).unwrapped
    env.level, env.render_mode = 7, "ansi"
    assert (bare.level, bare.render_mode, env.render_mode) == (7, "ansi", "ansi")
    bare.level = 8
    assert (env.level, env.members) == (8, bare.members)
