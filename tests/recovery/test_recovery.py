import collections
import re
import warnings

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete

import nanguard_env as ng
from nanguard_env.recovery import rules

from ..helpers import FREE, INF, NAN, ZERO, Scripted, bad, episode, files, incidents
from ..multi_agent_envs import Pair

ONES = np.ones(3, np.float32)


def first_step(line, space=FREE, good=ONES, **options):
    env = ng.guard(Scripted({1: line}, space, good=good), annotate_info="text", **options)
    env.reset()
    return env.step(ZERO)


def kind_and_field(step):
    note = step[4].get("nanguard", {})
    return note.get("kind"), note.get("field")


@pytest.mark.parametrize(
    "line",
    [
        {"observation": [1, 2.0, 3]},
        {"observation": (1, 2, 3)},
        {"observation": np.float64([1, 2, 3])},
        {"observation": np.ones((3, 1))},
        {"observation": np.array([1.0, 2, 3], object)},
        *(
            {"reward": r}
            for r in (1, True, np.float16(1), np.int8(1), np.ones(1), np.array(1.0), [1.0])
        ),
    ],
    ids=str,
)
def test_what_real_envs_return_is_handed_on_as_it_is(line):
    step = first_step(line)
    ((name, value),) = line.items()
    assert step[name == "reward"] is value
    assert step[4] == {}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"observation": None}, ("malformed", "observation")),
        ({"observation": np.ones(4)}, ("malformed", "observation")),
        ({"observation": [1, None, 3]}, ("malformed", "observation")),
        ({"observation": ["1", "2", "3"]}, ("malformed", "observation")),
        ({"observation": [1, NAN, 3]}, ("nan", "observation")),
        ({"reward": None}, ("malformed", "reward")),
        ({"reward": np.ones(2)}, ("malformed", "reward")),
        ({"reward": 10**400}, ("malformed", "reward")),
        ({"reward": np.float32([INF])}, ("inf", "reward")),
        ({"reward": 1e38}, ("magnitude", "reward")),
    ],
    ids=str,
)
def test_each_kind_of_fault_is_repaired(line, expected):
    step = episode(ng.guard(Scripted({2: line}), annotate_info="text"))[1]
    assert kind_and_field(step) == expected
    assert FREE.contains(step[0])
    assert np.isfinite(step[1])


@pytest.mark.parametrize("line", [{"reward": 1e39}, {"observation": np.float64([0, 1e39, 0])}])
def test_what_overflows_float32_is_a_fault_whatever_the_limit(line):
    step = first_step(line, Box(-1e300, 1e300, (3,), np.float64), max_magnitude=INF)
    assert kind_and_field(step)[0] == "magnitude"


def test_a_real_bound_allows_a_large_value_on_its_own_side():
    space = Box(0, 1e15, (3,))
    assert first_step(bad(1e14), space)[4] == {}
    assert kind_and_field(first_step(bad(-1e14), space))[0] == "magnitude"
    huge = float(np.finfo(np.float32).max)
    assert kind_and_field(first_step(bad(1e14), Box(-huge, huge, (3,))))[0] == "magnitude"


def test_nan_in_an_integer_space():
    step = first_step(bad(t=7), Box(0, 255, (3,), np.uint8), np.ones(3, np.uint8))
    np.testing.assert_array_equal(step[0], np.uint8([7, 1, 7]), strict=True)


NESTED = Dict(lidar=FREE, parts=spaces.Tuple([Discrete(3), FREE]), name=spaces.Text(5))
GOOD = {"lidar": ONES, "parts": (1, ONES), "name": "abc"}


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"parts": (2, bad()["observation"])}, ("nan", "observation.parts.1")),
        ({"parts": (None, ONES)}, ("malformed", "observation.parts.0")),
        ({"parts": (1,)}, ("malformed", "observation.parts")),
        ({"name": None}, ("malformed", "observation.name")),
    ],
)
def test_a_fault_in_one_key_leaves_the_others_fresh(change, expected):
    step = first_step({"observation": {**GOOD, "lidar": 5 * ONES, **change}}, NESTED, GOOD)
    assert kind_and_field(step) == expected
    assert NESTED.contains(step[0])
    assert step[0]["lidar"].tolist() == [5, 5, 5]


def test_a_missing_key():
    step = first_step({"observation": {"parts": (1, ONES), "name": "x"}}, NESTED, GOOD)
    assert kind_and_field(step) == ("malformed", "observation.lidar")
    assert NESTED.contains(step[0])


@pytest.mark.parametrize(
    ("space", "wrap"),
    [
        (spaces.Sequence(FREE), lambda x: (ONES, x)),
        (spaces.Sequence(Dict(x=FREE)), lambda x: ({"x": x},)),
        (spaces.Sequence(FREE, stack=True), lambda x: np.stack([ONES, x])),
        (spaces.Graph(FREE, None), lambda x: spaces.GraphInstance(x[None], None, None)),
        (spaces.OneOf([Discrete(2), FREE]), lambda x: (1, x)),
    ],
)
def test_floats_inside_spaces_of_varying_shape(space, wrap):
    assert first_step({"observation": wrap(2 * ONES)}, space, wrap(ONES))[4] == {}
    step = first_step({"observation": wrap(bad()["observation"])}, space, wrap(ONES))
    assert kind_and_field(step) == ("nan", "observation")
    assert space.contains(step[0])


def test_fill_goes_by_field_and_sign_so_a_hole_does_not_become_a_wall():
    options = {"fill": {"observation.lidar": {"posinf": 10.0}}}
    open_air, hole = ({**GOOD, "lidar": np.float32([v, 2, 2])} for v in (INF, -INF))
    step = first_step({"observation": open_air}, NESTED, GOOD, **options)
    assert (step[0]["lidar"].tolist(), step[4], open_air["lidar"][0]) == ([10, 2, 2], {}, INF)
    step = first_step({"observation": hole}, NESTED, GOOD, **options)
    assert kind_and_field(step) == ("inf", "observation.lidar")


def test_a_fault_is_seen_before_clipping():
    step = first_step(bad(INF), observation_bounds=(-5, 5))
    assert (kind_and_field(step)[0], step[0].tolist()) == ("inf", [0, 1, 0])


def test_nan_with_terminated_keeps_terminated():
    step = first_step({**bad(), "reward": NAN, "terminated": True})
    assert (step[0].tolist(), *step[1:4]) == ([0, 1, 0], 0.0, True, False)
    assert [fault.field for fault in incidents()[0].faults] == ["observation", "reward"]


def test_one_nan_element_in_10000_steps():
    env = ng.guard(Scripted({7777: bad()}, length=10_000))
    assert np.isfinite([step[0] for step in episode(env, ZERO)]).all()
    assert [incident.step for incident in incidents()] == [7777]


@pytest.mark.parametrize(
    ("own", "options", "paid"), [(10.0, {}, 0), (-7.0, {}, -7), (10.0, {"fault_reward": -3}, -3)]
)
def test_a_fault_is_no_prize(own, options, paid):
    assert first_step({**bad(), "reward": own}, **options)[1] == paid


def test_an_env_that_reuses_its_buffers_corrupts_neither_repair_nor_record():
    class Reusing(Scripted):
        buffer = np.zeros(3, np.float32)

        def step(self, action):
            action[:] = 99
            self.buffer[:], *rest = super().step(action)
            return self.buffer, *rest

    action = np.float32([0.5, 0.5])
    steps = episode(ng.guard(Reusing({3: bad(t=3)})), action)
    assert (steps[2][0].tolist(), action.tolist()) == ([3, 2, 3], [0.5, 0.5])
    (incident,) = incidents()
    assert [step.observation[0] for step in incident.recent] == [0, 1, 2, 3]
    assert incident.action.tolist() == incident.env_action.tolist() == [0.5, 0.5]


def test_a_reset_that_stays_bad_raises_and_a_retry_drops_the_seed():
    class Seeds(Scripted):
        def reset(self, *, seed=None, options=None):
            self.received.append(seed)
            return super().reset(seed=seed)

    env = Seeds({0: bad()})
    with pytest.raises(ng.NanGuardError, match="resets in a row"):
        ng.guard(env).reset(seed=5)
    assert env.received == [5] + [None] * (rules.RESET_ATTEMPTS - 1)


def lasting(in_episodes):
    return {t: {**bad(), "in_episodes": in_episodes} for t in range(5, 11)}


def test_the_budget_stops_the_run_and_its_offer_is_a_way_on():
    env = ng.guard(Scripted(lasting(range(99))))
    for _ in range(19):
        episode(env)
    with pytest.raises(ng.NanGuardError, match="20 of the last 20 episodes") as caught:
        episode(env)
    offer = re.search(r"guard\(env, (.*?)\)", str(caught.value))[1]
    assert offer == "fault_reward=-1, fault_budget=None"  # -0.1 - 0.2 - 0.3 - 0.4
    assert incidents()[-1].response == "raised"
    env = eval(f"ng.guard(env, {offer})", {"ng": ng, "env": Scripted(lasting(range(99)))})
    assert [episode(env)[-1][1] for _ in range(40)] == [-1] * 40


def test_the_budget_goes_by_recent_episodes():
    env = ng.guard(Scripted(lasting([*range(0, 300, 3), *range(300, 400)])))
    with pytest.raises(ng.NanGuardError, match="51 of the last 100"):
        for _ in range(400):
            episode(env, ZERO)
    assert 300 < ng.stats(env)["episodes"] < 351


@pytest.mark.parametrize(("every", "stops"), [(2, True), (10, False)])
def test_a_large_share_of_bridged_steps_stops_the_run(every, stops):
    env = ng.guard(Scripted({t: bad() for t in range(1, 2000, every)}, length=2000))
    try:
        episode(env, ZERO)
    except ng.NanGuardError as error:
        assert "steps were bridged" in str(error)
    assert ng.stats(env)["raised"] == stops


@pytest.mark.parametrize(
    "named", [np.linalg.LinAlgError, "numpy.linalg.LinAlgError", ["ValueError"]]
)
def test_recover_from_takes_types_and_names(named):
    step = first_step({"raises": np.linalg.LinAlgError("singular")}, recover_from=named)
    assert (step[0].tolist(), step[3], kind_and_field(step)) == (
        [1, 1, 1],
        True,
        ("exception", "env"),
    )


class Masked(Scripted):
    def __init__(self, masks, action_space, **settings):
        super().__init__(action_space=action_space, **settings)
        self.masks = masks

    def action_masks(self):
        return self.masks[min(self.t, 1)]


@pytest.mark.parametrize(
    ("space", "good", "mask", "kind"),
    [
        (Discrete(2), [True, False], np.zeros(2, bool), "empty_mask"),
        (Discrete(2), [True, False], [1.0, NAN], "nan"),
        (Discrete(2), [True, False], None, "malformed"),
        (Discrete(2), [True, False], [1, 1, 1], "malformed"),
        (MultiDiscrete([2, 2]), [1, 0, 0, 1], np.int8([1, 1, 0, 0]), "empty_mask"),
    ],
)
def test_a_bad_mask_cuts_the_episode(space, good, mask, kind):
    (step,) = episode(ng.guard(Masked([good, mask], space), annotate_info="text"))
    assert kind_and_field(step) == (kind, "action_mask")
    assert len(episode(ng.guard(Masked([good, mask], space), check_masks=False))) == 10


def test_an_empty_mask_on_the_last_step_is_no_fault():
    episode(ng.guard(Masked([[1, 0], [0, 0]], Discrete(2), length=1)))
    assert files() == []


@pytest.mark.parametrize("mask", [[0, 0], [1, NAN]])
def test_a_mask_in_the_observation_is_never_bridged_and_ends_up_usable(mask):
    space = Dict(action_mask=Box(0, 1, (2,)), observations=FREE)
    good = {"action_mask": np.float32([1, 0]), "observations": ONES}
    script = {1: {"observation": {**good, "action_mask": np.float32(mask)}}}
    (step,) = episode(ng.guard(Scripted(script, space, Discrete(2), good=good)))
    assert step[0]["action_mask"].sum() >= 1


def test_a_goal_env_is_never_bridged():
    space = Dict(observation=FREE, achieved_goal=FREE, desired_goal=FREE)
    good = dict.fromkeys(space, ONES)
    step = first_step({"observation": {**good, "achieved_goal": ONES * NAN}}, space, good)
    assert (step[3], step[4]["nanguard"]["response"]) == (True, "cut")


def test_mujocos_silent_reset_is_caught_each_time():
    def blow_up(env):
        env.reset(seed=0)
        env.unwrapped.data.qvel[:] = 1e30
        return env.step(np.zeros(6, np.float32))

    observation, _, terminated, truncated, _ = blow_up(gym.make("HalfCheetah-v5"))
    assert np.isfinite(observation).all() and not (terminated or truncated)
    env = ng.guard("HalfCheetah-v5", annotate_info="text")
    for _ in range(2):
        step = blow_up(env)
        assert (kind_and_field(step), step[3]) == (("simulator", "env"), True)


@pytest.mark.parametrize("limited", [False, True])
def test_an_endless_episode_warns_once(limited):
    env = Scripted(length=INF, good=ONES)
    env = ng.guard(gym.wrappers.TimeLimit(env, 10**9) if limited else env)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            env.reset()
            for _ in range(rules.ENDLESS_STEPS + 1):
                env.step(ZERO)
    assert ["mean return of NaN" in str(w.message) for w in caught] == [True] * (not limited)


def test_a_message_says_what_where_whose_and_what_next():
    with pytest.warns(ng.NanGuardWarning) as caught:
        step = first_step(bad())
    path = step[4]["nanguard"]["incident"]
    assert str(caught[0].message).startswith("The env returned NaN in observation[1] at step 1.")
    assert f"Incident: {path}\nNext: nanguard replay " in str(caught[0].message)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("container", [pd.DataFrame, pd.Series, collections.deque])
def test_an_observation_that_only_acts_like_an_array_is_bridged_and_recorded(container):
    step = first_step({"observation": container([5, NAN, 5])}, good=container([1.0, 2, 3]))
    assert step[0].tolist() == [5, 2, 5]
    assert np.ravel(incidents()[0].recent[0].observation).tolist() == [1, 2, 3]


@pytest.mark.parametrize(("pick", "steps"), [([0, 1], 10), ([0, 0], 1)])
def test_a_mask_nested_like_its_action_space(pick, steps):
    space = Dict(move=Box(-1, 1, (1,)), other=Discrete(2), pick=Discrete(2))
    masks = [{"move": None, "other": [1, 1], "pick": last} for last in ([1, 1], pick)]
    assert len(episode(ng.guard(Masked(masks, space)))) == steps


@pytest.mark.parametrize("reward", [[1.0, 2.0], {"a": 1.0}, None, np.ones((2, 2))], ids=str)
@pytest.mark.parametrize("kind", [Scripted, Pair])
def test_a_reward_that_has_never_been_one_number_stops_the_run(kind, reward):
    env = ng.guard(kind({1: {"reward": reward}}))
    env.reset()
    with pytest.raises(ng.NanGuardError, match=r"never had its declared type.*reward_space"):
        env.step(ZERO if kind is Scripted else {"a": 0, "b": ZERO})


def test_an_observation_that_has_never_fitted_stops_the_run_at_once():
    env = ng.guard(Scripted(good={"a": ONES}))
    with pytest.raises(ng.NanGuardError, match=r"never had its declared type.*observation_space"):
        env.reset()
    assert env.unwrapped.resets == 1


def test_a_crash_shows_nothing_of_the_rewards_type():
    script = {1: {"raises": KeyError()}, 2: {"reward": [1.0, 2.0]}}
    env = ng.guard(Scripted(script), recover_from=KeyError)
    env.reset(), env.step(ZERO)
    with pytest.raises(ng.NanGuardError, match="never had"):
        env.step(ZERO)


@pytest.mark.parametrize("healthy_steps", [0, 500])
def test_a_field_that_has_fitted_or_is_nan_is_repaired(healthy_steps):
    script = {0: {"observation": NAN, "in_episodes": [1]}, healthy_steps + 2: {"reward": None}}
    script |= {} if healthy_steps else {1: {"reward": NAN}}
    steps = episode(ng.guard(Scripted(script, length=510)))
    assert len(steps) == 510 and steps[healthy_steps + 1][4]["nanguard"]["bridged"]
