import copy
import pickle
import types
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode

import nanguard_env as ng
from nanguard_env.origin import schedule

from ...helpers import NAN, files, incidents, nanguard, said
from .simulators import FREE, Direct, Managed, Rsl, Vector, staggered

KINDS = [Direct, Managed, Rsl]


def begin(env):
    return env.get_observations() if hasattr(env, "num_actions") else env.reset()[0]


def play(env, steps, action=3.0):
    """A copy of each step's result."""
    begin(env)
    actions = torch.full((env.unwrapped.num_envs if hasattr(env, "unwrapped") else 4, 2), action)
    return [copy.deepcopy(env.step(actions.to(env.x.dtype))) for _ in range(steps)]


def seen(step):
    return step[0]["policy"] if isinstance(step[0], dict) else step[0]


def endings(steps, row):
    return [at for at, step in enumerate(steps, 1) if step[-2][row]]


def assert_finite(steps):
    assert all(seen(step).isfinite().all() and step[1].isfinite().all() for step in steps)


@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_simulator_is_left_alone(kind):
    with said() as messages:
        env = ng.guard(bare := kind())
        ours, theirs = play(env, 45), play(kind(), 45)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert (messages, files(), bare.received.unique().tolist()) == ([], [], [3])
    assert (ng.stats(env)["steps"], ng.stats(env)["episodes"]) == (180, 12)
    assert isinstance(env, gym.Env) == isinstance(bare, gym.Env)
    assert hasattr(env, "reset") == hasattr(bare, "reset")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("kind", [staggered(Direct), Managed, Rsl])
def test_a_lasting_fault_times_out_its_row_alone(kind, dtype):
    env = ng.guard(kind({3: 1}, dtype=dtype), fault_reward=-30.3)
    with torch.inference_mode():
        ours = play(env, 12)
    theirs = play(kind(dtype=dtype), 12)
    assert_finite(ours)
    assert endings(ours, 1) == [6]
    for own, other in zip(ours, theirs, strict=True):
        for part, expected in zip(
            (seen(own), *own[1:-1]), (seen(other), *other[1:-1]), strict=True
        ):
            torch.testing.assert_close(part[[0, 2, 3]], expected[[0, 2, 3]], rtol=0, atol=0)
    assert [float(step[1][1]) for step in ours[2:6]] == [torch.tensor(-30.3, dtype=dtype)] * 4
    assert ours[5][-1]["nanguard"]["cut"].tolist() == [0, 1, 0, 0]
    assert "nanguard" not in ours[6][-1]
    assert [ng.stats(env)[name] for name in ("faults", "bridged", "cut")] == [3, 2, 1]


@pytest.mark.parametrize("compare", [torch.eq, torch.ge, torch.gt])
@pytest.mark.parametrize("limit", [20, 20.0, torch.tensor([20, 15, 20, 20])], ids=str)
def test_a_time_out_works_however_the_env_compares(compare, limit):
    class Own(Rsl):
        max_episode_length = limit

        def time_outs(self):
            return compare(self.episode_length_buf, torch.as_tensor(limit))

    steps = play(ng.guard(Own({3: 1})), 10)
    assert_finite(steps)
    assert endings(steps, 1) == [7 if compare is torch.gt else 6]


class Timeless:
    def time_outs(self):
        return torch.zeros(self.num_envs, dtype=torch.bool)


def timeless(kind):
    return type("Timeless", (Timeless, kind), {})


def test_an_env_that_ignores_time_outs_is_reset_by_row():
    steps = play(ng.guard(timeless(Managed)({3: 1, 10: 2})), 14)
    assert_finite(steps)
    assert (endings(steps, 1), endings(steps, 2)) == ([7], [12])


@pytest.mark.parametrize("kind", [timeless(Direct), timeless(Rsl), Vector])
def test_with_no_way_to_restart_the_run_stops_and_is_told_of_restart(kind):
    with pytest.raises(ng.NanGuardError, match=r"sub-env 1.*\n.*Pass restart="):
        play(ng.guard(kind({3: 1})), 25)


@pytest.mark.parametrize("kind", [timeless(Direct), timeless(Rsl), Vector])
def test_restart_ends_the_episode_at_once(kind):
    bare = kind({3: 1})

    def restart(rows):
        bare.restart(rows)
        return bare.x[rows] if kind is Vector else {"policy": bare.x[rows]}

    steps = play(ng.guard(bare, restart=restart), 10)
    assert_finite(steps)
    assert endings(steps, 1) == [5]
    extras = steps[4][-1]
    assert seen(steps[4])[1].tolist() == [1, 1]
    assert seen([extras["final_obs"]])[1, 0] > 1
    if isinstance(bare, Rsl):
        assert extras["time_outs"].tolist() == [False, True, False, False]
        assert steps[4][2].dtype == torch.long


def test_a_reset_that_clears_the_envs_buffers_loses_no_ending():
    class Clearing(Managed):
        def restart(self, rows):
            super().restart(rows)
            if self.calls == 20 and not hasattr(self, "flags"):
                self.x[1] = NAN

        def step(self, actions):
            *result, truncated, extras = super().step(actions)
            if self.calls == 20:
                self.flags = truncated
            return *result, truncated, extras

        def reset(self, seed=None, env_ids=None, options=None):
            getattr(self, "flags", torch.ones(1)).zero_()
            return super().reset(seed, env_ids)

    env = ng.guard(Clearing())
    assert play(env, 20)[-1][3].all()
    assert ng.stats(env)["retried"] == 1


def test_the_first_observations_of_an_rsl_env_are_guarded():
    bare = Rsl()
    bare.x[2] = NAN
    env = ng.guard(bare)
    assert env.get_observations()["policy"].isfinite().all()
    steps = play(env, 3)
    assert_finite(steps)
    assert (endings(steps, 2), ng.stats(env)["retried"]) == ([1], 1)


def test_a_second_look_shows_what_was_handed_on_and_is_no_fault():
    env = ng.guard(Rsl({2: 0}))
    handed_on = seen(play(env, 2)[-1])
    assert torch.equal(env.get_observations()["policy"], handed_on)
    assert ng.stats(env)["faults"] == 1


@pytest.mark.parametrize(
    "answer", [lambda seen: (seen, None), lambda seen: seen, lambda seen: None]
)
def test_an_rsl_envs_own_reset_returns_what_it_did(answer):
    class Own(Rsl):
        def reset(self):
            return answer(self.get_observations())

    torch.testing.assert_close(ng.guard(Own()).reset(), Own().reset())


def test_writes_reach_the_env_as_the_runner_needs():
    env = ng.guard(bare := Rsl())
    env.episode_length_buf = torch.tensor([0, 19, 0, 0])
    assert endings(play(env, 2), 1) == [1]
    assert bare.episode_length_buf.tolist() == [2, 1, 2, 2]


@pytest.mark.parametrize("rows", [torch.tensor([2]), [2], (2,), slice(2, 3)], ids=str)
def test_a_reset_of_some_rows_leaves_the_others_episodes(rows):
    env = ng.guard(Managed({4: 1}))
    play(env, 3)
    env.reset(None, list(rows) if isinstance(rows, tuple) else rows)
    env.step(torch.zeros(4, 2))
    assert [step.step for step in incidents()[0].recent] == [0, 1, 2, 3, 4]
    assert incidents()[0].recent[0].observation["policy"].tolist() == [1, 1]
    assert ng.stats(env)["episodes"] == 5


def test_an_env_that_leaves_resets_to_its_caller_is_only_truncated():
    bare = timeless(Managed)({3: 1})
    bare.cfg = types.SimpleNamespace(auto_reset=False)
    assert endings(play(ng.guard(bare), 5), 1) == [5]
    assert bare.x[1].isnan().any()


def test_the_incident_has_the_rows_recent_steps():
    env = ng.guard(Managed({4: 2}))
    env.reset()
    actions = torch.zeros(4, 2)
    for step in range(1, 5):
        env.step(actions.copy_(torch.arange(4.0)[:, None] * step))  # a policy may reuse its buffer
    (incident,) = incidents()
    assert (incident.sub_env, incident.step, incident.field) == (2, 4, "observation.policy")
    assert [step.action[0] for step in incident.recent[1:]] == [2, 4, 6, 8]
    assert [(step.observation["policy"][0] - 1) * 64 for step in incident.recent] == [
        0,
        2,
        6,
        12,
        20,
    ]
    assert "sub-env 2" in nanguard("show", incident.path).stdout


def test_the_term_is_named():
    bare = Managed({2: 0})
    bare.observation_manager = types.SimpleNamespace(
        active_terms={"policy": ["height", "speed"]}, group_obs_term_dim={"policy": [(1,), (1,)]}
    )
    with pytest.warns(ng.NanGuardWarning, match=r"observation.policy\[1\] \(the term speed\)"):
        play(ng.guard(bare), 2)
    assert [fault.term for fault in incidents()[0].faults] == ["speed", None]


@pytest.mark.parametrize("from_call", [0, 3])
def test_an_observation_that_no_space_declares_is_checked(from_call):
    class Privileged(Direct):
        def observe(self):
            critic = torch.full((4, 3), NAN if self.calls == 5 else 1.0)
            return super().observe() | ({"critic": critic} if self.calls >= from_call else {})

    env = ng.guard(Privileged())
    assert play(env, 5)[-1][0]["critic"].unique().tolist() == [1]
    assert ng.stats(env)["by_field"] == {"observation.critic": 4}


FINALS = {
    "whole": lambda last, ended: {"policy": last},
    "one tensor": lambda last, ended: last,
    "ended rows": lambda last, ended: {"policy": last[ended]},
    "by row": lambda last, ended: [
        {"policy": v} if e else None for v, e in zip(last, ended, strict=True)
    ],
}


def with_finals(form, key="final_obs"):
    class Sticky(Managed):
        """Its extras keep the final observations until another row ends."""

        def step(self, actions):
            result = super().step(actions)
            if result[3].any():
                self.extras[key] = form(self.last, result[3])
            return result

    return Sticky


def tensors_in(value):
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    return [] if value is None else [value]


@pytest.mark.parametrize("key", ["final_obs", "final_observation"])
@pytest.mark.parametrize("form", FINALS.values(), ids=FINALS)
def test_final_observations_are_repaired_and_keep_their_form(form, key):
    env, bare = ng.guard(with_finals(form, key)({5: 1})), with_finals(form, key)()
    for one in (env, bare):
        one.max_episode_length = torch.tensor([20, 5, 5, 20])
    ours, theirs = play(env, 7), play(bare, 7)
    for own, other in zip(ours[4:], theirs[4:], strict=True):
        found, expected = tensors_in(own[-1][key]), tensors_in(other[-1][key])
        assert [one.shape for one in found] == [one.shape for one in expected]
        assert all(one.isfinite().all() for one in found)
    held = torch.cat([one.ravel() for one in tensors_in(ours[4][-1][key])])
    assert (held == 1 + 4 * 3 / 64).sum() == 1  # the last good value
    assert ng.stats(env)["by_field"] == {"observation.policy": 1, "reward": 1}


class Reads(TorchFunctionMode):
    """Counts the calls that bring a value from the device, or that must wait for one."""

    NAMES = {"item", "tolist", "numpy", "cpu", "nonzero", "equal", "unique", "masked_select"}
    NAMES |= {f"__{name}__" for name in ("bool", "int", "float", "index", "array", "getitem")}
    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.count += getattr(func, "__name__", "") in self.NAMES
        return func(*args, **kwargs or {})


def reads_per_step(make, steps, **options):
    counts = []
    for env in (ng.guard(make(), **options), make()):
        begin(env)
        counts.append([])
        for _ in range(steps):
            with Reads() as reads:
                env.step(torch.ones(4, 2))
            counts[-1].append(reads.count)
    return np.subtract(*counts).tolist()


class Growing(Managed):
    def observe(self):
        return {"policy": self.x, "large": self.x * 1.03**self.calls, "count": self.x.long()}


@pytest.mark.parametrize("kind", [*KINDS, Vector, Growing, *map(with_finals, FINALS.values())])
def test_a_healthy_step_reads_from_the_device_once(kind):
    assert reads_per_step(kind, 500) == [1] * 500


def test_so_it_does_with_bounds_and_with_a_mask():
    class Masked(Managed):
        single_action_space = Discrete(2)

        def observe(self):
            self.extras["action_mask"] = torch.ones(4, 2, dtype=torch.bool)
            return {"policy": self.x, "action_mask": torch.ones(4, 2)}

        def step(self, actions):
            return super().step(torch.ones(4, 2))

    options = {"observation_bounds": (-1, 1.1), "action_bounds": ([0, -3], [1, 5])}
    assert reads_per_step(Managed, 30, **options) == [1] * 30
    env = ng.guard(Masked())
    env.reset()
    with Reads() as reads:
        env.step(torch.zeros(4, dtype=torch.long))
    assert reads.count == 1


def test_so_it_does_with_a_vector_of_objectives_and_pays_the_worst_of_each():
    class Objectives(Managed):
        reward_space = FREE

        def pay(self):
            return torch.tensor([[-1.0, NAN if self.calls == 9 else -3]]).repeat(4, 1)

    assert reads_per_step(Objectives, 8) == [1] * 8
    assert play(ng.guard(Objectives()), 9)[-1][1].tolist() == [[-1, -3]] * 4


def test_so_it_does_with_a_fill():
    class Lidar(with_finals(FINALS["whole"])):
        def advance(self, actions):
            self.x[1, 0] = torch.inf
            return super().advance(actions)

    fill = {"observation": {"posinf": 7}, "reward": {"neginf": -9}}
    assert reads_per_step(Lidar, 30, fill=fill) == [1] * 30
    env = ng.guard(Lidar({25: 2}), fill=fill)
    steps = play(env, 25)
    assert (seen(steps[0])[1, 0], steps[0][1][1]) == (7, -9)
    assert steps[19][-1]["final_obs"]["policy"][1, 0] == 7
    assert ng.stats(env)["by_kind"] == {"nan": 2}


def test_a_large_batch_keeps_all_the_history_that_fits_its_limit():
    env = ng.guard(Managed({15: 1, 35: 2}, size=4096), max_history_mb=1)
    env.max_episode_length = 99
    play(env, 35)
    assert [len(one.recent) for one in incidents()] == [12, 12]


def test_so_it_does_again_after_a_fault_that_the_final_observations_still_hold():
    counts = reads_per_step(lambda: with_finals(FINALS["whole"])({3: 1}), 15)
    assert counts[2] > 1
    assert counts[7:] == [1] * 8


BOUNDS = st.floats(-1e4, 1e4, width=32)


@given(
    arrays(np.float32, (2, 2), elements=BOUNDS),
    arrays(np.float32, (4, 2), elements=st.floats(-2, 2, width=32)),
    st.booleans(),
)
def test_tensors_are_rescaled_as_arrays_are(sides, actions, normalizes):
    low, high = np.sort(sides, axis=0)
    kind = type("Bounded", (Vector,), {"single_action_space": Box(low, high)})
    env = ng.guard(bare := kind(), normalize_actions=normalizes, record_dir=None)
    env.reset()
    env.step(sent := torch.tensor(actions))
    received, share = bare.received.numpy(), actions.astype(float).clip(-1, 1) / 2 + 0.5
    expected = low * (1 - share) + high * share if normalizes else actions.clip(low, high)
    np.testing.assert_allclose(received, expected, atol=1e-6 * np.abs(sides).max() + 1e-30)
    assert ((low <= received) & (received <= high)).all()
    assert not normalizes or (received == expected)[np.abs(actions) >= 1].all()
    assert np.array_equal(sent, actions)


@given(
    st.integers(1, 3).flatmap(lambda n: arrays(np.float32, (n, 2), elements=st.floats(width=32))),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.float64]),
)
def test_the_one_read_misses_no_bad_value(values, dtype):
    values = torch.tensor(values).to(dtype)

    class Showing(Managed):
        def observe(self):
            return {"policy": values if self.calls else self.x}

        def pay(self):
            return torch.ones(self.num_envs, 2, dtype=dtype)[:, 1]  # which is not contiguous

    env = ng.guard(Showing(size=len(values), dtype=dtype), record_dir=None)
    is_good = values.double().abs() <= 1e10
    assert torch.equal(seen(play(env, 1)[0]), torch.where(is_good, values, 1))
    assert ng.stats(env)["faults"] == (~is_good).any(1).sum()


@pytest.mark.parametrize("value", [NAN, -np.inf, 1e20])
def test_a_bad_action_stops_the_run_and_the_env_gets_a_safe_one(value):
    env = ng.guard(bare := Rsl())
    with pytest.raises(ng.NanGuardError, match="policy sent"):
        play(env, 1, value)
    assert bare.received.abs().max() <= 1e10


def test_an_action_of_the_wrong_shape_never_reaches_the_env():
    with pytest.raises(ng.NanGuardError, match="malformed action"):
        ng.guard(bare := Rsl()).step(torch.zeros(4, 3))
    assert bare.calls == 0


def test_gradients_reach_the_action_after_a_step_in_inference_mode():
    bounds = {"single_action_space": Box(np.float32([0, 0]), np.float32([2, 4]))}
    env = ng.guard(bare := type("Bounded", (Vector,), bounds)())
    with torch.inference_mode():
        play(env, 1)
    env.step(actions := torch.zeros(4, 2, requires_grad=True))
    bare.received.sum().backward()
    assert actions.grad.tolist() == [[1, 2]] * 4


class Leaning(Managed):
    """At each call in `faults`, one row's cosine is a rounding error above 1."""

    def advance(self, actions):
        faults, self.faults = self.faults, {}
        self.is_traced = _get_current_dispatch_mode() is not None
        _, *ends = super().advance(actions)
        self.faults = faults
        cosine = torch.where(torch.arange(4) == faults.get(self.calls, -1), 1.0000002, 0.5)
        angle = torch.acos(cosine)
        return torch.cat([angle[:2], angle[2:]]) * 2, *ends


def test_a_fault_that_comes_again_is_traced_to_its_line():
    with said() as messages, torch.inference_mode():
        env = ng.guard(bare := Leaning({3: 0, 9: 1, 15: 2}))
        play(env, 16)
    assert "In the env's step, `acos` gave nan from 1." in messages[-1]
    assert [one.origin.source for one in incidents()] == ["angle = torch.acos(cosine)"] * 3
    assert not bare.is_traced
    assert "torch.acos(cosine)" in nanguard("show", files()[0]).stdout
    assert ng.stats(pickle.loads(pickle.dumps(env)))["faults"] == 3


def test_the_first_fault_starts_a_try_which_is_bounded(monkeypatch):
    monkeypatch.setattr(schedule, "TRIES", [(100.0, 4)])
    env, traced = ng.guard(bare := Leaning({3: 0, 9: 1, 16: 2, 18: 3})), []
    env.reset()
    for _ in range(20):
        env.step(torch.zeros(4, 2))
        traced += [bare.calls] * bare.is_traced
    assert traced == [4, 5, 6, 7]
    assert [one.origin.kind for one in incidents()] == ["unknown"] * 4


def test_a_nan_from_outside_torch_is_blamed_on_no_operation():
    class Engine(Managed):
        def pay(self):
            self.x.numpy()[self.calls % 4, 0] = NAN if self.calls % 7 == 0 else self.x[0, 1]
            return super().pay()

    with said() as messages:
        play(ng.guard(Engine()), 30)
    assert {one.origin.kind for one in incidents() if one.origin} == {"data"}
    assert "such as a physics engine" in messages[-1]


@pytest.mark.parametrize("kind", [*KINDS, Vector])
def test_check_takes_a_healthy_simulator(kind):
    result = ng.check(kind, max_steps=300)
    assert (result.ok, result.recommendation) == (True, "ng.guard(env)")
    assert 200 < result.steps <= 300
    assert "unbounded" not in str(result.notes)


def test_check_names_the_line_in_a_simulator():
    class Sinking(Rsl):
        def pay(self):
            return torch.sqrt(self.x[:, 0] - 0.9)

    (finding,) = ng.check(Sinking(), max_steps=1000).findings
    assert (finding.fault.field, finding.strategy) == ("reward", "corners")
    assert "torch.sqrt" in finding.origin.source
    assert ng.load(finding.incident).sub_env == finding.fault.sub_env


def test_gymnasiums_wrappers_may_be_beneath_and_above():
    beneath = gym.wrappers.OrderEnforcing(timeless(Managed)({3: 1}))
    env = gym.Wrapper(ng.guard(beneath))
    env.reset()
    for _ in range(8):
        env.step(torch.zeros(4, 2))
    assert (env.unwrapped.x.isfinite().all(), ng.stats(env)["cut"]) == (True, 1)


def test_a_wrapper_that_makes_one_env_of_a_simulator_is_one_env():
    class One(gym.Wrapper):
        observation_space = action_space = Box(-1, 1, (2,))

    assert isinstance(ng.guard(One(Managed(size=1))), ng.RecordIncidents)


def test_the_interface_of_rsl_rl_1_is_refused():
    with pytest.raises(TypeError, match="rsl_rl 3 or later"):
        ng.guard(type("Old", (Rsl,), {"get_privileged_observations": print})())


def test_a_nan_that_the_env_masks_in_another_row_is_not_blamed():
    class Masking(Managed):
        def pay(self):
            speed = torch.tensor([0.0, 1, 1, 1])
            heading = speed / speed
            is_off = torch.arange(4) == (2 if self.calls % 5 == 0 else -1)
            tilt = torch.acos(heading * torch.where(is_off, 1.01, 0.5))
            return torch.where(speed > 0, torch.stack([heading, tilt], 1).sum(1), 0)

    play(ng.guard(Masking()), 16)
    assert {one.origin.operation for one in incidents()} == {"acos"}


@pytest.mark.parametrize("options", [{}, {"observation_bounds": (-100, 100)}], ids=str)
@pytest.mark.parametrize(
    ("declared", "value"),
    [
        (np.float32, torch.tensor(7)),
        (np.float32, torch.tensor(True)),
        (np.uint8, torch.tensor(0.5)),
    ],
)
def test_a_group_keeps_its_values_whatever_dtype_it_declares(declared, value, options):
    class Seeing(Managed):
        bounds = (0, 255) if declared is np.uint8 else (-np.inf, np.inf)
        single_observation_space = Dict(policy=FREE, camera=Box(*bounds, (3,), declared))

        def observe(self):
            return super().observe() | {"camera": value.repeat(4, 3)}

    for step in play(ng.guard(Seeing({2: 1}), **options), 8):
        torch.testing.assert_close(step[0]["camera"], value.repeat(4, 3))


def test_a_tuple_is_checked_and_what_has_no_rows_costs_no_read():
    class Odd(Managed):
        def observe(self):
            strays = {"time": torch.tensor(1.0), "none": torch.ones(4, 0)}
            return {"policy": self.x, "pair": (self.x * 2, self.x * 3), **strays}

    assert reads_per_step(Odd, 5) == [1] * 5
    first, second = play(ng.guard(Odd({2: 1})), 2)[-1][0]["pair"]
    assert (first + second).isfinite().all()


def test_an_env_may_step_in_an_inference_mode_of_its_own():
    class Inferring(Managed):
        @torch.inference_mode()
        def step(self, actions):
            self.episode_length_buf = self.episode_length_buf.clone()
            return super().step(actions)

    assert endings(play(ng.guard(Inferring({3: 1})), 7), 1) == [6]


def test_an_rsl_wrapper_says_how_many_actions_it_takes():
    class Wider:
        num_envs, num_actions = 4, 5

        def __init__(self):
            self.env = Managed()
            self.get_observations = self.env.observe

        def step(self, actions):
            observations, rewards, _, dones, extras = self.env.step(actions[:, :2])
            return observations, rewards, dones, extras

    assert ng.guard(Wider()).step(torch.zeros(4, 5))[1].tolist() == [-2] * 4


def test_the_action_is_judged_as_it_was_sent():
    env = ng.guard(bare := Managed({1: 2}))
    env.reset()
    env.step(bare.x)  # into which the env then puts a NaN
    assert incidents()[0].fault.side == "env"


def test_a_fault_that_only_a_second_look_shows_is_counted_once():
    env = ng.guard(bare := Rsl())
    play(env, 2)
    bare.x[3] = NAN
    assert all(env.get_observations()["policy"].isfinite().all() for _ in range(2))
    assert (ng.stats(env)["faults"], incidents()[0].sub_env) == (1, 3)


def test_restart_may_call_the_guarded_env():
    env = ng.guard(Managed({3: 1}), restart=lambda rows: env.reset(env_ids=rows))
    assert endings(play(env, 8), 1) == [5]
    assert ng.stats(env)["episodes"] == 5


def test_the_interface_of_rsl_rl_2_is_refused_at_the_first_look():
    class Old(Rsl):
        def get_observations(self):
            return self.x, {"observations": {"critic": self.x}}

    with pytest.raises(TypeError, match="rsl_rl 3 or later"):
        ng.guard(Old()).get_observations()


@pytest.mark.parametrize("value", [NAN, 1e20])
def test_finals_that_repeat_the_observation_repeat_its_repair(value):
    class Repeating(Managed):
        def observe(self):
            self.x[1, 0] = value if self.calls == 2 else self.x[0, 0]
            self.extras["final_observation"] = {"policy": self.x.clone()}
            return super().observe()

    observations, *_, extras = play(ng.guard(Repeating()), 2)[-1]
    torch.testing.assert_close(extras["final_observation"], observations)


def test_an_infinity_from_an_engine_is_not_blamed_on_the_sine_that_reads_it():
    class Arms(Rsl):
        def pay(self):
            self.x.numpy()[1, 0] = -np.inf if self.calls % 7 == 0 else 0.0
            reward = self.x[:, 0].sin()
            self.x.numpy()[1, 0] = 0.0
            return reward

    with said() as messages:
        play(ng.guard(Arms()), 30)
    assert messages[-1].startswith("Origin: No traced operation made the -inf")
    assert "such as a physics engine" in messages[-1]


def test_a_state_that_diverges_is_not_blamed_on_the_reward_that_squares_it():
    class Diverging(Rsl):
        speed = torch.ones(4)

        def pay(self):
            self.speed = 2 * self.speed
            return -self.speed.square()

    with said() as messages:
        play(ng.guard(Diverging(), fault_budget=None), 22)
    assert "self.speed = 2 * self.speed" in messages[1]


def test_a_nan_that_numpy_makes_in_a_batch_of_tensors_gets_a_suspect():
    class Mixed(Rsl):
        def pay(self):
            depth = np.sqrt(np.float32([1, -1 if self.calls % 30 == 5 else 1, 1, 1]))
            return 2 * torch.from_numpy(depth)

    with said() as messages, warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        play(ng.guard(Mixed()), 40)
    assert "is a suspect" in messages[1] and "depth = np.sqrt" in messages[1]


def test_a_value_that_is_too_large_is_traced_to_where_it_grows():
    class Growing(Rsl):
        def pay(self):
            force = torch.exp(torch.full((4,), 30.0 * (self.calls % 5 == 0)))
            return -0.5 * force

    with said() as messages:
        play(ng.guard(Growing()), 10)
    assert "force = torch.exp" in messages[1]


@pytest.mark.parametrize("is_handled", [False, True])
def test_check_finds_a_nan_that_only_decides_done(is_handled):
    class Flipping(Rsl):
        def step(self, actions):
            observations, rewards, dones, extras = super().step(actions)
            angle = torch.acos(torch.where(actions[:, 0] > 0.9, -1.0000002, 1.0))
            fell = (angle > 1.2) | (angle.isnan() & is_handled)
            return observations, rewards, (dones.bool() | fell).long(), extras

    findings = ng.check(Flipping, max_steps=200).findings
    found = [(one.fault.kind, one.origin.operation) for one in findings]
    assert found == ([] if is_handled else [("unseen_nan", "acos")])
