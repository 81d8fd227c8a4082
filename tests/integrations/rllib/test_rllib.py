import functools
import re
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import ray
import torch
from gymnasium.spaces import Box, Tuple
from ray import tune
from ray.cluster_utils import Cluster
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.pre_checks.env import check_multiagent_environments
from ray.tune.search.variant_generator import generate_variants

import nanguard_env as ng
from examples.runaway_point import RunawayPoint
from nanguard_env.integrations.rllib import guard_config

from ...helpers import FREE, INF, NAN, ZERO, Scripted, bad, files, incidents, python, said
from ...learner.learners import WITHOUT_THE_PACKAGE, is_finite, spoil_gradient
from .envs import CutAtTimes, Glitchy, MaskedModule, MaskedTeam, Team

OLD_STACK = {"enable_rl_module_and_learner": False, "enable_env_runner_and_connector_v2": False}
SMALL = {"fcnet_hiddens": [16]}


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    """Two nodes. Only the second has CPUs, so remote runners are never on the driver's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("cluster"))
        nodes = Cluster(
            initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False}
        )
        ray.init(nodes.address, log_to_driver=False)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))  # as on a machine
        nodes.add_node(num_cpus=4)  # only now, or an old Ray may put the driver on it
    yield
    ray.shutdown()
    nodes.shutdown()


@pytest.fixture
def build():
    built = []

    def build(config):
        built.append(config.build_algo())
        return built[-1]

    yield build
    for algorithm in built:
        algorithm.stop()


def ppo(env, runners=0, **env_config):
    config = PPOConfig().environment(env, env_config=env_config).debugging(seed=0)
    config.env_runners(num_env_runners=runners).rl_module(model_config=SMALL)
    return config.training(train_batch_size_per_learner=128, minibatch_size=64, num_epochs=1)


def weights(algorithm):
    if algorithm.config.enable_rl_module_and_learner:
        return algorithm.learner_group.get_weights()
    return algorithm.get_weights()


def test_an_incident_from_another_node_reaches_the_driver_and_replays(build, tmp_path):
    class Own(RLlibCallback):
        def on_train_result(self, *, result, **_):
            result["own"] = result["nanguard"]["faults"]

    (tmp_path / "runner").mkdir()
    algorithm = build(guard_config(ppo(Glitchy, 1, home=str(tmp_path / "runner")).callbacks(Own)))
    with pytest.warns(ng.NanGuardWarning, match="On an env runner, the env returned NaN"):
        result = algorithm.train()
    (node,) = algorithm.env_runner_group.foreach_env_runner(
        lambda _: ray.get_runtime_context().get_node_id(), local_env_runner=False
    )
    assert node != ray.get_runtime_context().get_node_id()
    assert result["own"] == result["nanguard"]["by_kind"]["nan"] == 13
    assert [path.name for path in files()] == [p.name for p in files("runner/nanguard_incidents")]
    assert len(files()) == 5
    assert ng.replay(files()[-1]).reproduced and not ng.load(files()[-1]).withheld


def test_without_guard_config_rllib_swallows_the_error(build):
    tune.register_env("strict", lambda config: ng.guard(Glitchy(config), on_fault="raise"))
    result = build(ppo("strict", 1).fault_tolerance(delay_between_env_runner_restarts_s=0)).train()
    assert not result.get("num_env_steps_sampled_lifetime")


@pytest.mark.parametrize("runners", [0, 1])
def test_a_guard_that_raises_stops_the_driver_with_our_message(build, runners):
    algorithm = build(guard_config(ppo(Glitchy, runners), on_fault="raise"))
    with pytest.raises(ng.NanGuardError, match="NaN in observation") as caught:
        algorithm.train()
    assert str(files()[0].absolute()) in str(caught.value)


@pytest.mark.parametrize(("form", "runners"), [("id", 1), ("creator", 1), ("guarded creator", 0)])
def test_each_way_to_name_an_env(build, form, runners):
    gym.register("DriverOnly-v0", Scripted, kwargs={"script": {3: bad()}})
    tune.register_env("creator", Glitchy)
    tune.register_env("guarded creator", lambda config: ng.guard(Glitchy(config)))
    config = ppo("DriverOnly-v0" if form == "id" else form, runners)
    assert build(guard_config(config)).train()["nanguard"]["faults"] == 13
    assert isinstance(config.env, str)


def test_unbounded_actions_end_in_nan_bare_and_not_guarded(build):
    def config(seed):  # a high learning rate brings the crash forward from 70k steps
        config = ppo(RunawayPoint).api_stack(**OLD_STACK).debugging(seed=seed)
        model = {"fcnet_hiddens": [32, 32], "fcnet_activation": "relu"}
        config.training(lr=0.01, entropy_coeff=0.01, model=model, train_batch_size=1024)
        config.training(minibatch_size=128, num_epochs=8)
        return config.env_runners(num_envs_per_env_runner=16)

    runs = ((seed, train_until(build(config(seed)), 20_000)) for seed in range(1, 9))
    seed, (died_at, error, _) = next(run for run in runs if run[1][1])
    assert "Expected parameter loc" in str(error)
    algorithm = build(guard_config(config(seed), action_bounds=(-1, 1)))
    assert train_until(algorithm, died_at + 4000)[1] is None
    assert is_finite(weights(algorithm))


def team(faults, floor=-1e9, old_stack=False):
    config = ppo(MaskedTeam, 1, faults=faults).fault_tolerance(restart_failed_env_runners=False)
    config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
    if old_stack:
        return config.api_stack(**OLD_STACK).training(train_batch_size=128, model=SMALL)
    spec = RLModuleSpec(MaskedModule, model_config={"floor": floor})
    return config.rl_module(rl_module_spec=spec)


def illegal_moves(algorithm):
    def count(runner):
        env = runner.env.envs[0].unwrapped
        return getattr(env, "env", env).illegal_moves

    return algorithm.env_runner_group.foreach_env_runner(count, local_env_runner=False)[0]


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
    with pytest.raises(
        Exception, match=r"The actor died|Expected parameter logits|contains either `inf`, `nan`"
    ):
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


def diverging(config_class, old_stack=True):
    """A healthy env, and an entropy bonus that nothing opposes."""
    config = config_class().environment("MountainCarContinuous-v0").debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=16, rollout_fragment_length=16)
    config.training(entropy_coeff=0.1, lr=3e-3).reporting(min_time_s_per_iteration=0)
    relu = {"fcnet_activation": "relu"}
    if old_stack:
        config.api_stack(**OLD_STACK).resources(num_gpus=0)
        return config.training(train_batch_size=256, model=relu)
    return config.training(train_batch_size_per_learner=256).rl_module(model_config=relu)


def train_until(algorithm, steps):
    """The steps sampled, the error that ended the run, and the first warning with its step."""
    sampled, warned = 0, None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            while sampled < steps:
                sampled = algorithm.train().get("num_env_steps_sampled_lifetime", sampled)
                ours = [w for w in caught if w.category is ng.NanGuardWarning]
                warned = warned or (ours and (sampled, str(ours[0].message)))
        except (ValueError, RuntimeError) as error:
            return sampled, error, warned
    return sampled, None, warned


@pytest.mark.parametrize("config_class", [IMPALAConfig, APPOConfig])
def test_a_diverging_learner_dies_bare_and_is_named_guarded(build, config_class):
    died_at, error, _ = train_until(build(diverging(config_class)), 300_000)
    assert re.match("The learner thread died|Expected parameter", str(error))

    algorithm = build(guard_config(diverging(config_class)))
    _, error, (warned_at, warning) = train_until(algorithm, died_at + 20_000)
    assert warned_at <= died_at - 2000
    assert re.search(r"env's output was finite for all [\d,]+ steps; log_std rose from", warning)
    assert "entropy_coeff (now 0.1) or lr (now 0.003)" in warning
    assert error is None or isinstance(error, ng.NanGuardError)
    assert is_finite(weights(algorithm))


@pytest.mark.parametrize("config_class", [IMPALAConfig, APPOConfig])
def test_with_a_cap_it_runs_60k_steps(build, config_class):
    algorithm = build(guard_config(diverging(config_class), max_log_std=2))
    assert train_until(algorithm, 60_000)[1] is None
    assert is_finite(weights(algorithm))
    counts = algorithm.train()["nanguard"]
    assert counts["log_std"] <= 2 and counts["actions_at_bound"] > 0


@pytest.mark.parametrize("cap", [None, 2])
@pytest.mark.parametrize("config_class", [IMPALAConfig, APPOConfig])
def test_on_the_new_stack_a_log_std_on_its_way_to_the_cap_is_reported(build, config_class, cap):
    algorithm = build(guard_config(diverging(config_class, old_stack=False), max_log_std=cap))
    _, error, (_, warning) = train_until(algorithm, 8000)
    counts = algorithm.train()["nanguard"]
    assert (error, "log_std has reached" in warning) == (None, True)
    assert counts["log_std"] <= (cap or 20)
    assert counts["actions_at_bound"] > 0.6


def first_parameter(algorithm):
    return next(algorithm.learner_group._learner.module["default_policy"].parameters())


def test_one_nan_gradient_is_zeroed_in_silence_bare_and_reported_guarded(build):
    algorithm = build(ppo("Pendulum-v1"))
    spoil_gradient(first_parameter(algorithm), [1])
    algorithm.train()

    algorithm = build(guard_config(ppo("Pendulum-v1")))
    spoil_gradient(first_parameter(algorithm), [1])
    with pytest.warns(ng.NanGuardWarning, match=r"gradient of default_policy\..* is NaN"):
        assert algorithm.train()["nanguard"]["skipped"] == 1
    state = algorithm.learner_group._learner.get_state()
    assert is_finite([state["rl_module"], state["optimizer"]])
    restored = type(algorithm).from_checkpoint(
        algorithm.save_to_path(str(Path("saved").absolute()))
    )
    assert is_finite(weights(restored))
    assert restored.train()["nanguard"]["skipped"] == 0
    restored.stop()


@pytest.mark.parametrize("stack", ["local learner", "remote learner", "old"])
def test_a_bug_in_a_model_is_traced_to_its_line(build, stack):
    config = ppo("Pendulum-v1").training(num_epochs=2)
    if stack == "old":
        config.api_stack(**OLD_STACK).training(model=SMALL, train_batch_size=128)
    algorithm = build(guard_config(config.learners(num_learners=int(stack == "remote learner"))))

    def add_bug(model):
        def root_of_zero(layer, _, output):
            return output + (output - output.detach()).square().sqrt()

        linear = next(one for one in model.modules() if isinstance(one, torch.nn.Linear))
        linear.register_forward_hook(root_of_zero)

    if stack == "old":
        add_bug(algorithm.get_policy().model)
    else:
        algorithm.learner_group.foreach_learner(lambda one: add_bug(one.module["default_policy"]))
    with pytest.warns(ng.NanGuardWarning, match=r"`SqrtBackward0`.*\n.*test_rllib.py:"):
        algorithm.train()
    assert [incident.origin.operation for incident in incidents()] == ["SqrtBackward0"]


def test_repeated_skips_in_a_remote_learner_stop_the_driver(build):
    algorithm = build(guard_config(ppo("Pendulum-v1").learners(num_learners=1), max_skips=2))
    algorithm.learner_group.foreach_learner(
        lambda learner: spoil_gradient(
            next(learner.module["default_policy"].parameters()), range(99), NAN
        )
    )
    with pytest.raises(ng.NanGuardError, match="updates were skipped"):
        algorithm.train()
    assert is_finite(weights(algorithm))
    assert incidents()[-1].response == "raised"


def test_a_checkpoint_loads_without_the_package(build):
    algorithm = build(guard_config(ppo("Pendulum-v1"), max_log_std=2))
    algorithm.train()
    path = algorithm.save_to_path(str(Path("saved").absolute()))
    load = (
        f"from ray.rllib.algorithms import Algorithm; Algorithm.from_checkpoint({path!r}).train()"
    )
    result = python("-c", WITHOUT_THE_PACKAGE + load)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "nothing is guarded" in result.stderr


def sac(env):
    config = SACConfig().environment(env).rl_module(model_config=SMALL)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=60)
    return config.training(
        num_steps_sampled_before_learning_starts=40, train_batch_size_per_learner=16
    )


@pytest.mark.parametrize("make", [ppo, sac])
def test_a_healthy_run_is_quiet(build, make):
    algorithm = build(guard_config(make("Pendulum-v1")))
    with warnings.catch_warnings():
        warnings.simplefilter("error", ng.NanGuardWarning)
        counts = [algorithm.train()["nanguard"] for _ in range(2)][-1]
    assert (counts["faults"], counts["skipped"], files()) == (0, 0, [])
    assert counts["updates"] > 0
    assert -3 < counts["log_std"] < 3


def test_a_healthy_run_is_bit_identical(build):
    def trained(guard):
        algorithm = build(guard(ppo("MountainCarContinuous-v0")))
        algorithm.train()
        return weights(algorithm)

    torch.testing.assert_close(trained(guard_config), trained(lambda c: c), rtol=0, atol=0)


def test_torch_skip_nan_gradients_does_the_opposite_and_is_refused(build):
    config = ppo("Pendulum-v1").framework(torch_skip_nan_gradients=True)
    algorithm = build(config.copy().training(minibatch_size=128))
    spoil_gradient(first_parameter(algorithm), [1])
    with pytest.raises((ValueError, RuntimeError), match=r"nan|std >= 0"):
        for _ in range(2):
            algorithm.train()
    with pytest.raises(ng.NanGuardError, match="opposite of its name"):
        guard_config(config)


VALVE = Box(0, 10, (2,))


def on_old_stack(config):
    return config.api_stack(**OLD_STACK).training(train_batch_size=128, model=SMALL)


@pytest.mark.parametrize("form", ["PolicySpec", "tuple", "RLModuleSpec", "[-1, 1]"])
def test_a_config_that_names_an_action_space_is_rescaled_once(build, form):
    tune.register_env("valve", lambda _: Scripted(action_space=VALVE))
    config = ppo("valve")
    if form == "RLModuleSpec":
        config.rl_module(rl_module_spec=RLModuleSpec(action_space=VALVE))
    else:
        parts = None, FREE, Box(-1, 1, (2,)) if form == "[-1, 1]" else VALVE, {}
        spec = parts if form == "tuple" else PolicySpec(*parts)
        on_old_stack(config).multi_agent(policies={"default_policy": spec})
    algorithm = build(guard_config(config))
    algorithm.train()
    env = algorithm.env_runner.env.unwrapped
    assert np.mean(getattr(env, "envs", [env])[0].unwrapped.received) == pytest.approx(5, abs=1)


def test_a_multi_agent_envs_unwrapped_is_read_and_written_as_it_was_bare():
    bare = Team()
    env = ng.guard(bare).unwrapped
    env.level, env.render_mode = 7, "ansi"
    assert (bare.level, bare.render_mode, env.render_mode) == (7, "ansi", "ansi")
    bare.level = 8
    assert (env.level, env.members) == (8, bare.members)


class AtariEnv(Scripted):
    """RLlib knows an Atari env by its text and its images."""

    def __init__(self):
        super().__init__(observation_space=Box(0, 255, (4, 4, 3), np.uint8))

    def __str__(self):
        return "<AtariEnv<ALE/Stub-v0>>"


def test_an_atari_env_is_still_known_as_one():
    gym.register("ALE/Stub-v0", AtariEnv)
    for env, is_atari in {"ALE/Stub-v0": True, "Pendulum-v1": False}.items():
        config = on_old_stack(ppo(env))
        assert (guard_config(config).is_atari, config.is_atari) == (is_atari, is_atari)
    with pytest.raises(ValueError, match="both kinds"):
        guard_config(on_old_stack(ppo(tune.grid_search(["ALE/Stub-v0", "Pendulum-v1"]))))


@pytest.mark.parametrize("search", [tune.grid_search, tune.choice])
def test_each_env_of_a_search_is_guarded(build, search):
    config = guard_config(ppo(search(["Pendulum-v1", Glitchy])))
    variants = generate_variants({"env": config.env}, random_state=0)
    envs = {variant["env"] for _, variant in variants} | {*getattr(config.env, "categories", ())}
    counts = [build(config.copy().environment(env)).train()["nanguard"] for env in envs]
    assert sorted((one["faults"], one["steps"] > 100) for one in counts) == [(0, True), (13, True)]
    with pytest.raises(ValueError, match="guarded already"):
        guard_config(config)


def test_max_log_std_keeps_a_search_over_model_configs():
    sizes = [{"fcnet_hiddens": [8]}, {"fcnet_hiddens": [16]}]
    config = guard_config(
        ppo(Glitchy).rl_module(model_config=tune.grid_search(sizes)), max_log_std=2
    )
    assert config._model_config == tune.grid_search([s | {"log_std_clip_param": 2} for s in sizes])


def scored(config, evaluation_config, runners=0):
    sizes = {"evaluation_duration": 6, "evaluation_num_env_runners": runners}
    return config.evaluation(evaluation_interval=1, evaluation_config=evaluation_config, **sizes)


@pytest.mark.parametrize("form", ["overrides", "on a runner", "a whole config", "old stack"])
def test_the_evaluation_env_is_guarded_and_its_cut_episodes_are_called_out(build, form):
    tune.register_env("healthy", lambda _: Scripted())
    own = scored(ppo(CutAtTimes), None) if form == "a whole config" else {"env": CutAtTimes}
    config = scored(ppo("healthy"), own, form == "on a runner")
    algorithm = build(guard_config(on_old_stack(config) if form == "old stack" else config))
    with said() as messages:
        result = [algorithm.train() for _ in range(2)][-1]
    assert sum("cut an evaluation episode short" in message for message in messages) == 1
    for part, is_flattered in ((result, False), (result["evaluation"], True)):
        figures = part["env_runners"] | part["env_runners"].get("custom_metrics", {})
        assert figures["episode_return_clean_mean"] == pytest.approx(-5.5)
        assert (figures["episode_return_mean"] > -5) == is_flattered


def test_an_evaluation_env_that_was_set_later_is_called_out(build):
    config = scored(guard_config(ppo("Pendulum-v1")), {"env": "Pendulum-v1"})
    with pytest.warns(ng.NanGuardWarning, match="evaluation env is not guarded"):
        build(config.evaluation(evaluation_duration=1)).evaluate()


@pytest.mark.parametrize("several", [False, True], ids=["RLModuleSpec", "MultiRLModuleSpec"])
def test_max_log_std_holds_under_a_module_spec(build, several):
    spec = own = RLModuleSpec(model_config=DefaultModelConfig(fcnet_hiddens=[8]))
    spec = MultiRLModuleSpec(rl_module_specs={"default_policy": spec}) if several else spec
    config = ppo("Pendulum-v1").rl_module(rl_module_spec=spec)
    config.training(minibatch_size=8, num_epochs=4, entropy_coeff=100, lr=0.05, use_kl_loss=False)
    algorithm = build(guard_config(config, max_log_std=2))
    assert max(algorithm.train()["nanguard"]["log_std"] for _ in range(3)) == 2
    assert own.model_config.log_std_clip_param == 20


@pytest.mark.parametrize("runners", [0, 1])
def test_an_algorithm_from_a_checkpoint_has_counts_of_its_own(build, runners, capsys):
    algorithm = build(guard_config(ppo(Glitchy, runners)))
    algorithm.train()
    path = algorithm.save_to_path(str(Path("saved").absolute()))
    restored = type(algorithm).from_checkpoint(path)
    assert [one.train()["nanguard"]["faults"] for one in (restored, algorithm)] == [13, 26]
    algorithm.stop(), capsys.readouterr()
    restored.train()
    restored.stop()
    assert capsys.readouterr().err.count("env faults: 26 (nan)") == 1


def test_endless_overflows_under_rllibs_gradient_scaler_stop_the_run(build):
    scaler = functools.partial(torch.amp.GradScaler, "cpu")
    config = ppo("Pendulum-v1").experimental(_torch_grad_scaler_class=scaler)
    algorithm = build(guard_config(config.training(minibatch_size=8)))
    spoil_gradient(first_parameter(algorithm), [1, 2, *range(17, 999)], INF)
    assert algorithm.train()["nanguard"]["skipped"] == 0
    with pytest.raises(ng.NanGuardError, match="scaler's scale down to"):
        for _ in range(3):
            algorithm.train()


def test_restart_is_refused_since_each_env_has_a_guard_of_its_own():
    with pytest.raises(ValueError, match="restart= is for a batch"):
        guard_config(PPOConfig().environment("CartPole-v1"), restart=print)
