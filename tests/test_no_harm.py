"""What worked bare works guarded: the guard neither ends such a run nor changes it in silence."""

import copy
import enum
import pickle
import tracemalloc
import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import FrameStackObservation, TimeLimit

import nanguard_env as ng

from .helpers import FREE, INF, NAN, ZERO, Scripted, bad, episode, files, incidents, python, said
from .multi_agent_envs import Pair, TurnTaking


def test_a_blanket_error_filter_shows_the_warning_and_ends_nothing():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        warnings.simplefilter("error", UserWarning)
        assert len(episode(ng.guard(Scripted({3: bad()})))) == 10
    assert [(one.category, "NaN in" in str(one.message)) for one in shown] == [
        (ng.NanGuardWarning, True)
    ]
    assert len(files()) == 1


def test_a_filter_that_names_our_category_outranks_a_later_blanket_one():
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("ignore", ng.NanGuardWarning)
        warnings.filterwarnings("error", "Another text", ng.NanGuardWarning)
        warnings.simplefilter("error")
        episode(ng.guard(Scripted({3: bad()})))
        assert shown == []
        warnings.simplefilter("error", ng.NanGuardWarning)
        warnings.simplefilter("error")
        with pytest.raises(ng.NanGuardWarning):
            episode(ng.guard(Scripted({3: bad()})))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize("bounds", [(-(2**-12), 2**-12), (0, 2**-12), (-INF, INF)])
@pytest.mark.parametrize("rescales", [False, True])
@pytest.mark.parametrize("batched", [False, True])
def test_our_arithmetic_never_trips_numpys_error_state(dtype, bounds, rescales, batched):
    script = {2: {"observation": np.float64([1e-300, NAN, 1e300])}, 4: {"reward": 1e-320}}
    script[6] = {"observation": np.float64([1e-300, -INF, 1]), "reward": np.float32(INF)}
    space = Box(-INF, INF, (3,), np.float64 if batched else dtype)
    env = Scripted(script, space, Box(*bounds, (2,), dtype))
    env = SyncVectorEnv([lambda one=env: one]) if batched else env
    options = {"fill": {"observation": {"neginf": 1e-300}}, "normalize_actions": rescales}
    actions = [np.float32([1e-42, 0]), np.float64([1e-300, 1e3])] * 4
    with np.errstate(all="raise"), said() as messages:
        env = ng.guard(env, observation_bounds=(-1e-300, 1e3), **options)
        env.reset()
        for action in actions:
            env.step(action[None] if batched else action)
    assert (ng.stats(env)["bridged"], len(files())) == (2, 2), messages


class Sensor(enum.Enum):
    LEFT = 1


class Named(str, enum.Enum):
    LEFT = "left"


def keyed(key):
    observed, acted = Dict({key: Dict({key: FREE})}), Dict({key: Box(0, 10, (2,))})
    script = {t: {"observation": {key: {key: bad(t=t)["observation"]}}} for t in (2, 3)}
    return Scripted(script, observed, acted, good={key: {key: np.ones(3, np.float32)}})


@pytest.mark.parametrize("key", [Sensor.LEFT, Named.LEFT, (0, "a"), 7, 0.5, None, b"raw"], ids=repr)
def test_any_dict_key_is_bridged_recorded_and_replayed(key):
    steps = episode(ng.guard(keyed(key)), {key: ZERO})
    assert [step[0][key][key].tolist() for step in steps[1:3]] == [[2, 1, 2], [3, 1, 3]]
    replayed = []
    assert ng.replay(files()[0], lambda: replayed.append(keyed(key)) or replayed[-1]).reproduced
    assert {one[key][0] for env in replayed for one in env.received} == {5}

    envs = ng.guard(SyncVectorEnv([lambda: keyed(key)]))
    envs.reset()
    assert [envs.step({key: ZERO[None]})[0][key][key][0, 1] for _ in range(3)] == [1, 1, 1]
    assert len(incidents()[-1].recent) == 3


@pytest.mark.parametrize("reward", [np.ma.masked, np.ma.masked_all(1)], ids=["scalar", "array"])
def test_a_masked_reward_is_a_nan(reward):
    env = ng.guard(Scripted({3: {"reward": reward}}))
    assert episode(env)[2][1] == -0.2
    assert (ng.stats(env)["by_kind"], np.isnan(incidents()[0].reward)) == ({"nan": 1}, True)


def test_a_masked_observation_is_judged_by_the_data_that_a_trainer_reads():
    hidden, harmless = np.ma.masked_invalid([1, NAN, 1]), np.ma.masked_equal([1.0, 9.0, 1.0], 9)
    env = ng.guard(Scripted({2: {"observation": harmless}, 3: {"observation": hidden}}))
    steps = episode(env)
    assert steps[1][0] is harmless
    assert (np.asarray(steps[2][0]).tolist(), ng.stats(env)["faults"]) == ([1, 9, 1], 1)


def test_info_may_be_none():
    class Silent(Scripted):
        def _result(self):
            return *super()._result()[:4], None

    class SilentPair(Pair):
        def reset(self, seed=None, options=None):
            return super().reset(seed)[0], None

    script = {0: {**bad(), "in_episodes": [1]}, 3: bad()}
    infos = [step[4] for step in episode(ng.guard(Silent(script)))]
    assert [info and info["nanguard"]["bridged"] for info in infos[1:3]] == [None, 1]
    assert ng.guard(SilentPair()).reset()[1] is None
    assert ng.guard(SilentPair(script)).reset()[1]["b"]["nanguard"]["retried"] == 1


@pytest.mark.parametrize("batched", [False, True])
def test_a_glitch_that_a_frame_stack_repeats_is_bridged_within_the_budget(batched):
    def stacked(script):
        return FrameStackObservation(Scripted(script), 4)

    env = SyncVectorEnv([lambda: stacked({3: bad(t=3)})]) if batched else stacked({3: bad(t=3)})
    env, action = ng.guard(env), ZERO[None] if batched else ZERO
    for _ in range(60):
        env.reset()
        frames = [env.step(action)[0] for _ in range(10)]
    assert frames[4].reshape(4, 3)[:, 1].tolist() == [2, 2, 4, 5]
    assert (ng.stats(env)["bridged"], ng.stats(env)["cut"]) == (240, 0)
    assert len(episode(ng.guard(stacked({t: bad() for t in range(1, 10)})))) == 6


def wide(bad_keys):
    """300 keys, of which `bad_keys(step)` are NaN."""
    space = Dict({f"k{at}": Box(-1, 1, (1,)) for at in range(300)})
    good = dict.fromkeys(space, ZERO[:1])
    views = {t: good | {f"k{at}": ZERO[:1] * NAN for at in bad_keys(t)} for t in range(1, 41)}
    return Scripted({t: {"observation": v} for t, v in views.items()}, space, length=40, good=good)


@pytest.mark.slow
def test_one_fault_in_many_keys_is_one_warning_and_one_quota_of_files():
    env = ng.guard(wide(lambda t: range(300) if t % 4 == 0 else ()))
    with said() as messages:
        episode(env)
    assert (len(messages), len(files())) == (2, 5)
    assert "Origin: " in messages[1]
    assert "observation.k1, observation.k10 and 297 more fields too" in messages[0]


def test_a_fault_that_moves_through_the_keys_is_ten_warnings():
    with said() as messages:
        episode(ng.guard(wide(lambda t: [t] if t % 2 else ()), record_dir=None))
    assert len(messages) == 10


class Tunable(Scripted):
    gravity = 10

    def weigh(self):
        return self.gravity


def test_attributes_are_read_and_set_as_they_were_bare():
    bare = Tunable()
    env = ng.guard(bare)
    env.gravity, env.fresh, env.render_mode = 1, 2, "human"
    env.set_wrapper_attr("newer", 3)
    assert (bare.gravity, bare.fresh, bare.render_mode, bare.newer) == (1, 2, "human", 3)
    bare.gravity = 5
    assert (env.gravity, env.weigh(), env.get_wrapper_attr("gravity")) == (5, 5, 5)
    del env.fresh
    assert not hasattr(env, "fresh") and not hasattr(bare, "fresh")
    for name in ("action", "observation", "compute_reward", "metadata"):
        setattr(env, name, {"own": name})
        assert getattr(bare, name) == env.get_wrapper_attr(name) == {"own": name}
    assert len(episode(env)) == 10
    for twin in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        twin.gravity = 6
        assert (twin.unwrapped.gravity, bare.gravity) == (6, 5)


def test_a_wrapper_beneath_gets_the_writes_that_it_got_bare():
    env = ng.guard(TimeLimit(Scripted(), 9))
    env._max_episode_steps = 2
    assert len(episode(env)) == 2


def test_a_subclass_keeps_its_own_attributes():
    class Counting(ng.CheckFinite):
        def __init__(self, env):
            super().__init__(env)
            self.gravity = 0

    assert Counting(Tunable()).unwrapped.gravity == 10


@pytest.mark.parametrize("kind", [Pair, TurnTaking])
def test_a_write_reaches_a_pettingzoo_env(kind):
    bare = kind()
    ng.guard(bare).level = 7
    assert bare.level == 7


def test_a_reset_that_takes_no_options_gets_none():
    class Plain(Scripted):
        def reset(self, seed=None):
            return super().reset(seed=seed)

    assert len(episode(ng.guard(Plain()), seed=0)) == 10


def test_an_async_vector_env_is_guarded_when_it_is_stepped_in_two_halves():
    def stacked():
        return FrameStackObservation(Scripted({1: bad()}, action_space=Box(0, 10, (2,))), 4)

    envs = ng.guard(AsyncVectorEnv([stacked]))
    envs.reset_async()
    envs.reset_wait()
    for _ in range(5):
        envs.step_async(ZERO[None])
        assert np.isfinite(envs.step_wait(timeout=60)[0]).all()
    assert (envs.get_attr("received")[0][0].tolist(), ng.stats(envs)["bridged"]) == ([5, 5], 4)
    envs.close()


def test_the_counts_of_workers_that_cannot_answer_are_refused_clearly():
    envs = AsyncVectorEnv([lambda: ng.guard(Scripted())])
    envs.reset()
    envs.step_async(ZERO[None])
    with pytest.raises(ng.NanGuardError, match="middle of a step"):
        ng.stats(envs)
    assert envs.step_wait()[1].tolist() == [-0.1]
    envs.close()
    with pytest.raises(ng.NanGuardError, match=r"are closed.*before close"):
        ng.stats(envs)


RNG = np.random.default_rng(0)
POLICIES_IN_ENV_UNITS = {
    "constant": ((0, 10), np.full(900, 3)),
    "uniform": ((0, 10), RNG.uniform(0, 10, 900)),
    "uniform, symmetric": ((-2, 2), RNG.uniform(-2, 2, 900)),
    "a new Gaussian, clipped": ((0, 10), RNG.normal(size=900).clip(0, 10)),
    "squashed": ((-2, 2), 2 * np.tanh(RNG.normal(size=900))),
    "trained": ((-50, 50), RNG.normal(20, 5, 900)),
}


def warnings_about(bounds, actions, batched=False):
    env = Scripted(action_space=Box(*bounds, (1,)), length=INF)
    env = ng.guard(SyncVectorEnv([lambda: env]) if batched else env)
    env.reset()
    with said() as messages:
        for action in np.float32(actions):
            env.step(action.reshape(env.action_space.shape))
    return messages


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("name", POLICIES_IN_ENV_UNITS)
def test_actions_in_the_envs_own_units_are_called_out_once(name, batched):
    (message,) = warnings_about(*POLICIES_IN_ENV_UNITS[name], batched)
    assert "normalize_actions=False" in message


@pytest.mark.parametrize(
    "bounds", [(0, 10), (-2, 2), (-10, 10), (-1, 1), (-0.4, 0.4), (5, 100), (-100, 100)]
)
def test_an_unclipped_gaussian_is_no_cause_for_a_warning(bounds):
    rng = np.random.default_rng(0)
    for mean, std in [
        (0, 1),
        (0, 0.5),
        (0, 3),
        (0.9, 0.3),
        (-1.2, 0.2),
        (1.5, 1),
        (2, 0.2),
        (3, 1),
        (0, 15),
    ]:
        assert warnings_about(bounds, rng.normal(mean, std, 900)) == [], (mean, std)


@pytest.mark.parametrize(
    "make",
    [
        lambda space: Scripted(action_space=space),
        lambda space: Scripted(action_space=Dict(push=space, on=Discrete(2))),
        lambda space: SyncVectorEnv([lambda: Scripted(action_space=space)]),
        lambda space: Pair(action_space=space),
    ],
    ids=["one env", "a Dict", "a batch", "agents"],
)
def test_bounds_that_stand_for_infinity_are_called_out(make):
    def messages(size, **options):
        with said() as heard:
            ng.guard(make(Box(-size, size, (2,))), **options)
        return heard

    (message,) = messages(1e10)
    assert "[-1e+10, 1e+10]" in message and "action_bounds=" in message
    assert messages(1e10, normalize_actions=False) == messages(1e10, action_bounds=(-3, 3)) == []
    assert messages(1e4) == []


def test_action_bounds_replace_only_the_huge_ones():
    bare = Scripted(action_space=Box(np.float32([0, -5]), np.float32([1e10, 5])))
    env = ng.guard(bare, action_bounds=(-3, 3))
    episode(env, np.float32([1, 1])), episode(env, np.float32([-1, -1]))
    assert (bare.received[0].tolist(), bare.received[-1].tolist()) == ([3, 5], [0, -5])
    assert bare.action_space.is_bounded()


def test_a_large_value_is_told_a_limit_that_lets_it_through():
    def orbit():
        return Scripted(dict.fromkeys(range(3), bad(9e9)) | {3: bad(7.5e12)})

    with said() as messages:
        episode(ng.guard(orbit()))
    assert "max_magnitude={'observation': 1e+14}" in messages[0]
    assert episode(ng.guard(orbit(), max_magnitude={"observation": 1e14}))[2][4] == {}
    with said() as messages:
        episode(ng.guard(Scripted({3: {"reward": 1e39}})))
    assert "max_magnitude" not in messages[0]


@pytest.mark.parametrize(
    ("values", "is_recommended"),
    [
        ([7.5e12] * 11, True),
        ([3e9 * t for t in range(11)], True),
        ([100.0**t for t in range(11)], False),
        ([0, 1, 1e12], False),
    ],
    ids=["always large", "a growing balance", "a blow-up", "a spike"],
)
def test_check_recommends_a_higher_limit_only_for_steady_values(values, is_recommended):
    def make():
        return Scripted(dict(enumerate(map(bad, values))))

    result = ng.check(make, max_steps=300)
    assert any("max_magnitude" in note for note in result.notes)
    assert ("max_magnitude" in result.recommendation) == is_recommended
    if is_recommended:
        env = eval(result.recommendation, {"ng": ng, "gym": gym, "env": make()})
        assert len(episode(env)) == 10 and ng.stats(env)["faults"] == 0


RUN = """
import warnings, nanguard_env as ng
from tests.helpers import Scripted, bad, episode
envs = [ng.guard(Scripted({t: bad() for t in SCRIPT})) for _ in range(2)]
"""


@pytest.mark.parametrize("ending", ["", "[env.close() for env in envs]"], ids=["exit", "close"])
def test_a_run_with_faults_ends_with_one_summary(ending):
    result = python("-c", f"SCRIPT = 2, 3, 4{RUN}list(map(episode, envs))\n{ending}")
    assert result.stderr.count("summary") == 1
    last, origin = result.stderr.splitlines()[-2:]
    assert origin.startswith("  Origin of nan in observation of Scripted: ")
    assert "env faults: 6 (nan); steps bridged: 4; episodes cut short: 2." in last


@pytest.mark.parametrize(
    "start", ["SCRIPT = ()", "SCRIPT = [2]\nimport warnings, nanguard_env as ng\n{ignore}"]
)
def test_a_healthy_or_silenced_run_has_no_summary(start):
    start = start.format(ignore="warnings.simplefilter('ignore', ng.NanGuardWarning)")
    result = python("-c", f"{start}{RUN}list(map(episode, envs))")
    assert (result.returncode, result.stderr) == (0, "")


class Levels(Scripted):
    """Its methods take arguments of their own."""

    def reset(self, seed=None, options=None, level=0):
        self.level = level
        return super().reset(seed=seed)

    def step(self, action, drain=0):
        self.level -= drain
        observation, _, *rest = super().step(action)
        return observation, np.sqrt(np.float64(self.level)), *rest

    def render(self, camera=0):
        return camera

    def close(self, save=False):
        self.saved = save


WRAPPERS = [ng.guard, ng.CheckFinite, ng.ClampAction, ng.NormalizeAction, ng.ClampObservation]


@pytest.mark.parametrize("wrap", [*WRAPPERS, lambda e: ng.guard(e, observation_bounds=(-9, 9))])
def test_the_envs_own_arguments_reach_it(wrap):
    env = wrap(bare := Levels())
    env.reset(level=13)
    assert (env.step(ZERO, drain=4)[1], env.step(ZERO, 5)[1]) == (3, 2)
    env.reset(7, None, 2)
    assert (bare.level, bare.np_random_seed) == (2, 7)
    env.close(save=True)
    assert (env.render(camera=1), env.render(2), bare.saved) == (1, 2, True)


def test_the_envs_own_arguments_are_replayed():
    env = ng.guard(Levels())
    env.reset(level=3)
    env.step(ZERO, 2), env.step(ZERO, drain=2)
    assert ng.replay(files()[0]).reproduced


@pytest.mark.parametrize("kind", [Pair, TurnTaking, SyncVectorEnv])
def test_so_do_those_of_several_agents_and_of_a_batch(kind):
    class Own(kind):
        def reset(self, *, seed=None, options=None, level=0):
            self.level = level
            return super().reset(seed=seed, options=options)

        def render(self, camera=0):
            return camera

    env = ng.guard(bare := Own([Scripted]) if kind is SyncVectorEnv else Own())
    env.reset(level=2)
    assert (bare.level, env.render(camera=1)) == (2, 1)


def traced_bytes(work):
    """What its result holds, and the most that it took."""
    tracemalloc.start()
    try:
        return (work(), *tracemalloc.get_traced_memory())[1:]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("clone", [copy.deepcopy, pickle.dumps])
def test_a_copy_does_not_grow_with_the_run(clone):
    env, sizes = ng.guard("CartPole-v1"), []
    for episodes in (20, 2000):
        for _ in range(episodes):
            episode(env, 0)
        sizes.append(traced_bytes(lambda: clone(env))[0])
    assert sizes[1] < 1.5 * sizes[0]


def test_a_copy_made_within_an_episode_records_an_incident_that_replays():
    env = ng.guard(Scripted({5: {**bad(), "in_episodes": [4]}}))
    for _ in range(3):
        episode(env)
    env.reset(), env.step(ZERO)
    node = copy.deepcopy(env)
    for one in (env, node):
        for _ in range(4):
            one.step(ZERO)
    assert [ng.replay(path, locate=False).outcome for path in files()] == ["reproduced"] * 2


LARGE = {
    "arrays": lambda: [np.ones(5000, np.float32) for _ in range(1001)],
    "rows": lambda: [{"a": 1.0}] * 1_000_000,
    "keys": lambda: dict.fromkeys(range(300_000), 1.0),
    "texts": lambda: ["x" * 1000] * 20_000,
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_argument_is_not_copied(name):
    data = LARGE[name]()
    env = Scripted(script=None, good=data)
    assert traced_bytes(lambda: ng.guard(env))[1] < 3e6
