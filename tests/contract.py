"""What every kind of guard promises. A subclass says how to make and play its kind of env.

In each, one member (sub-env 1, or agent "b") follows a script, and `step` returns what it saw.
"""

import contextlib
import pickle
import warnings

import mujoco
import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete

import nanguard_env as ng
from nanguard_env.core.guard import guard_of

from .helpers import FREE, INF, NAN, ZERO, bad, files, incidents

BALL = "<mujoco><worldbody><body><freejoint/><geom size='1'/></body></worldbody></mujoco>"


def second_row(batch):
    return {key: rows[1] for key, rows in batch.items()} if isinstance(batch, dict) else batch[1]


class Contract:
    can_cut = True
    is_batch = False  # so it neither replays, nor knows which sub-env has raised
    sees_flags = True  # where the library casts them to bool, NaN is True
    who = (None, None)  # agent, sub-env

    def make(self, script=None, **settings):
        raise NotImplementedError

    def member(self, env):
        """The Scripted env that follows the script."""
        raise NotImplementedError

    def step(self, env, action):
        """The member's observation, reward, whether its episode ended, and the guard's note."""
        raise NotImplementedError

    def simulator_owner(self, env):
        """The object that would hold the env's MjData."""
        return self.member(env)

    def paying_in(self, env, dtype):
        """The env, with its rewards in that dtype if the library would have cast them."""
        return env

    def ends_or_is_refused(self):
        """Where one episode cannot be cut, the run stops, and is told the way out."""
        refusal = pytest.raises(ng.NanGuardError, match=r"no safe way to restart.*Pass restart=")
        return contextlib.nullcontext() if self.can_cut else refusal

    def guard(self, env, **options):
        return ng.guard(env, **options)

    def play(self, script, steps, settings=None, action=ZERO, **options):
        self.bare = self.make(script, **settings or {})
        self.env = self.guard(self.bare, **{"annotate_info": "text", **options})
        self.env.reset()
        return [self.step(self.env, action) for _ in range(steps)]

    def test_a_healthy_env_is_left_alone(self):
        with warnings.catch_warnings():
            warnings.simplefilter("error", ng.NanGuardWarning)
            seen = self.play({}, 5)
        assert [(o.tolist(), r, end, note) for o, r, end, note in seen] == [
            ([t] * 3, pytest.approx(-t / 10), False, None) for t in range(1, 6)
        ]
        assert (ng.stats(self.env)["faults"], files()) == (0, [])

    @pytest.mark.parametrize(("value", "kind"), [(NAN, "nan"), (-INF, "inf"), (1e20, "magnitude")])
    def test_a_glitch_is_bridged_counted_announced_and_recorded(self, value, kind):
        with pytest.warns(ng.NanGuardWarning, match=r"observation\[1\]") as caught:
            seen = self.play({3: bad(value, t=3), 6: bad(value)}, 7)
        observation, reward, ended, note = seen[2]
        assert (observation.tolist(), ended) == ([3, 2, 3], False)
        assert reward <= np.float32(-0.3) + 1e-6
        assert (note["kind"], note["field"], note["response"]) == (kind, "observation", "bridged")
        _, *later = (str(w.message) for w in caught if w.category is ng.NanGuardWarning)
        assert ["Origin: " in text for text in later] in ([], [True])
        assert ng.stats(self.env)["by_kind"] == {kind: 2}
        incident = ng.load(note["incident"])
        assert (incident.agent, incident.sub_env, incident.index) == (*self.who, (1,))
        np.testing.assert_array_equal(incident.observation, np.float32([3, value, 3]))
        assert [s.observation.tolist() for s in incident.recent if s.observation is not None][
            -2
        ] == [2] * 3

    def test_a_bad_reward_pays_the_worst_so_far(self):
        seen = self.play({1: {"reward": -4.0}, 2: {"reward": 9.0}, 3: {"reward": NAN}}, 4)
        assert [reward for _, reward, _, _ in seen] == pytest.approx([-4, 9, -4, -0.4])

    @pytest.mark.parametrize("line", [bad(1e6), {"reward": -1e9}])
    def test_an_outlier_is_announced_recorded_and_handed_on(self, line):
        with pytest.warns(ng.NanGuardWarning, match="an outlier in"):
            seen = self.play({250: line}, 251, {"length": 300})
        observation, reward, _, note = seen[249]
        assert (observation[1] == 1e6 or reward == -1e9, note) == (True, None)
        counts, (incident,) = ng.stats(self.env), incidents()
        assert (counts["outliers"], counts["faults"], counts["by_kind"]) == (1, 0, {})
        assert (incident.kind, incident.agent, incident.sub_env) == ("outlier", *self.who)

    def test_an_outlier_can_be_repaired(self):
        seen = self.play({250: bad(1e6, t=7)}, 250, {"length": 300}, on_outlier="repair")
        observation, _, _, note = seen[-1]
        assert (observation.tolist(), note["kind"]) == ([7, 249, 7], "outlier")
        assert (ng.stats(self.env)["outliers"], ng.stats(self.env)["bridged"]) == (0, 1)

    def test_a_nan_for_terminated_is_a_fault_and_ends_the_episode(self):
        _, _, ended, _ = self.play({2: {"terminated": NAN}}, 2)[-1]
        assert ended == 1
        assert ng.stats(self.env)["by_field"] == ({"terminated": 1} if self.sees_flags else {})

    def test_the_note_in_info_is_of_numbers_by_default(self):
        note = self.play({2: bad()}, 2, annotate_info=True)[1][3]
        assert [note[name] for name in ("bridged", "cut", "retried")] == [1, 0, 0]
        assert all(np.asarray(value).dtype.kind in "ib" for value in note.values())

    def test_info_can_be_left_alone(self):
        script = {2: bad(t=2)} | ({0: {**bad(), "in_episodes": [1]}} if self.can_cut else {})
        observation, _, _, note = self.play(script, 2, annotate_info=False)[1]
        assert (observation.tolist(), note, ng.stats(self.env)["bridged"]) == ([2, 1, 2], None, 1)

    def test_a_lasting_fault_ends_the_episode(self):
        script = {t: bad() for t in range(2, 10)}
        if self.can_cut:
            seen = self.play(script, 4)
            assert [ended for _, _, ended, _ in seen] == [False, False, False, True]
            assert np.isfinite(seen[-1][0]).all()
            assert ng.stats(self.env)["cut"] == 1
        else:
            with pytest.raises(ng.NanGuardError, match="Pass restart="):
                self.play(script, 4)

    def test_the_last_observation_is_finite(self):
        observation, _, ended, _ = self.play({3: bad(t=3)}, 3, {"length": 3})[-1]
        assert (observation.tolist(), ended) == ([3, 2, 3], True)

    def test_raise_names_the_incident(self):
        with pytest.raises(ng.NanGuardError, match="env returned NaN in reward") as caught:
            self.play({2: {"reward": NAN}}, 2, on_fault="raise")
        assert str(incidents()[0].path.absolute()) in str(caught.value)

    def test_a_bad_action_never_reaches_the_env(self):
        with pytest.raises(ng.NanGuardError, match=r"policy sent NaN in action\[0\]"):
            self.play({}, 1, action=np.float32([NAN, 0]))
        assert self.member(self.bare).received == []

    def test_actions_are_rescaled_and_the_callers_array_is_kept(self):
        action = np.float32([-1, 3])
        self.play({}, 1, {"action_space": Box(10, 20, (2,))}, action)
        assert self.member(self.bare).received[0].tolist() == [10, 20]
        assert action.tolist() == [-1, 3]

    def test_fill_and_observation_bounds(self):
        options = {"fill": {"observation": {"posinf": 50}}, "observation_bounds": (-5, 5)}
        observation, _, _, note = self.play({1: bad(INF)}, 1, **options)[0]
        assert (observation.tolist(), note) == ([0, 5, 0], None)

    def test_an_empty_mask_is_never_bridged(self):
        script = {t: {"info": {"action_mask": np.int8([t < 2, 0])}} for t in range(5)}
        arguments = script, 2, {"action_space": Discrete(2)}, 0
        if self.can_cut:
            _, _, ended, note = self.play(*arguments)[-1]
            assert (ended, note["kind"]) == (True, "empty_mask")
        else:
            with pytest.raises(ng.NanGuardError, match="no legal action"):
                self.play(*arguments)

    def test_an_exception_is_recorded_and_passed_on(self):
        error = KeyError("solver")
        with pytest.raises(KeyError) as caught:
            self.play({2: {"raises": error}}, 2)
        assert caught.value is error
        assert incidents()[0].kind == "exception"

    def test_recover_from(self):
        if not self.is_batch:
            observation, _, ended, _ = self.play(
                {2: {"raises": KeyError()}}, 2, recover_from=LookupError
            )[-1]
            assert (observation.tolist(), ended) == ([1, 1, 1], True)
        else:
            with pytest.raises(ValueError, match="Guard each sub-env, with recover_from="):
                self.guard(self.make(), recover_from=LookupError)

    def test_a_bad_reset(self):
        script = {0: {**bad(), "in_episodes": [1, 2]}}
        if self.can_cut:
            self.play(script, 1)
            assert (self.member(self.bare).resets, ng.stats(self.env)["retried"]) == (3, 2)
        else:
            with pytest.raises(ng.NanGuardError, match="at reset"):
                self.play(script, 1)

    def test_replay(self):
        self.play({3: bad()}, 4)
        result = ng.replay(files()[0], None if self.is_batch else lambda: self.make({3: bad()}))
        if not self.is_batch:
            assert result.reproduced, result.message
            assert ng.replay(files()[0], lambda: self.make()).outcome == "fixed"
        else:
            assert result.outcome == "impossible"
            assert "around a whole batch" in result.message

    def test_an_unknown_field_fails_at_construction(self):
        with pytest.raises(ValueError, match="Valid fields: observation, action, reward"):
            self.guard(self.make(), max_magnitude={"obs": 5})

    def test_the_error_survives_pickling(self):
        with pytest.raises(ng.NanGuardError) as caught:
            self.play({1: bad()}, 1, on_fault="raise")
        assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)

    def test_the_adapter_declares_what_it_cannot_do(self):
        limits = guard_of(self.guard(self.make())).limits
        assert [limit is None for limit in limits] == [self.can_cut, not self.is_batch, True]

    def test_the_worst_reward_may_come_with_the_empty_mask_of_a_last_step(self):
        lost = {"reward": -100.0, "info": {"action_mask": np.int8([0, 0])}}
        self.play({1: lost}, 1, {"action_space": Discrete(2), "length": 1}, 0)
        self.member(self.bare).script = {1: {"reward": NAN}}
        self.env.reset()
        assert self.step(self.env, 0)[1] == -100
        assert ng.stats(self.env)["by_kind"] == {"nan": 1}

    @pytest.mark.parametrize(
        ("dtype", "penalty"), [("?", -10), ("i8", -0.5), ("u1", -10), ("f2", -1e5), ("f4", -2)]
    )
    def test_the_penalty_is_paid_in_any_reward_dtype(self, dtype, penalty):
        script = {t: {"reward": np.dtype(dtype).type(0)} for t in (1, 2)}
        script[2].update(bad())
        env = self.guard(self.paying_in(self.make(script), dtype), fault_reward=penalty)
        env.reset()
        assert [float(self.step(env, ZERO)[1]) for _ in range(2)] == [0, penalty]

    def test_mujocos_alarm_ends_the_episode(self):
        model, bare = mujoco.MjModel.from_xml_string(BALL), self.make()
        data = self.simulator_owner(bare).data = mujoco.MjData(model)
        env = self.guard(bare)
        env.reset()
        assert self.step(env, ZERO)[3] is None
        data.qvel[:] = 1e30
        mujoco.mj_step(model, data)
        assert np.isfinite(data.qvel).all()  # it has reset itself
        with self.ends_or_is_refused():
            assert self.step(env, ZERO)[2]
        assert (ng.stats(env)["faults"], incidents()[0].kind) == (1, "simulator")

    @pytest.mark.parametrize(("mask", "kind"), [([0, 0], "empty_mask"), ([1, NAN], "nan")])
    def test_a_bad_mask_in_the_observation_ends_the_episode(self, mask, kind):
        good = {"action_mask": np.float32([1, 0]), "seen": np.ones(3, np.float32)}
        space = Dict(action_mask=Box(0, 1, (2,)), seen=FREE)
        settings = {"observation_space": space, "action_space": Discrete(2), "good": good}
        script = {2: {"observation": {**good, "action_mask": np.float32(mask)}}}
        with self.ends_or_is_refused():
            observation, _, ended, _ = self.play(script, 2, settings, 0)[-1]
            assert (ended, observation["action_mask"].sum() >= 1) == (True, True)
        assert ng.stats(self.env)["by_kind"] == {kind: 1}

    def test_a_guard_over_a_guard_is_that_guard_or_is_refused(self):
        env = self.guard(self.make({1: {"reward": NAN}}), fault_reward=-3)
        with pytest.raises(ValueError, match="guarded already"):
            self.guard(env, fault_reward=-3, max_incidents=1)
        env = self.guard(env, fault_reward=-3)
        env.reset()
        assert self.step(env, ZERO)[1] == -3
        assert (ng.stats(env)["faults"], len(files())) == (1, 1)


class OneAgentContract(Contract):
    """For envs and batches whose members are Gymnasium envs."""

    def over_guards(self, script, **options):
        """A guard over an env whose members have guards of their own."""
        raise NotImplementedError

    @pytest.mark.parametrize("mask", [np.ones(3, bool), np.ones(5, bool), [1] * 8, None], ids=str)
    def test_action_masks_of_the_wrong_size_end_the_episode(self, mask):
        bare = self.make(action_space=Discrete(4))
        for one in getattr(bare, "envs", [bare]):
            one.action_masks = lambda one=one: mask if one.t else np.ones(4, bool)
        env = self.guard(bare)
        env.reset()
        with self.ends_or_is_refused():
            assert self.step(env, 0)[2]
        members = getattr(env, "num_envs", 1) if self.can_cut else 1  # or the first stops the run
        assert ng.stats(env)["by_kind"] == {"malformed": members}

    def test_an_exception_of_action_masks_is_recorded_and_passed_on(self):
        bare = self.make(action_space=Discrete(2))
        for one in getattr(bare, "envs", [bare]):
            one.action_masks = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            self.guard(bare).reset()
        assert incidents()[0].kind == "exception"

    def test_a_faulty_steps_own_reward_is_never_the_worst_healthy_one(self):
        seen = self.play({1: {**bad(), "reward": -50.0}, 3: {"reward": NAN}}, 3)
        assert seen[0][1] == -50
        assert -0.31 < seen[2][1] < -0.19  # the other row of a batch has paid -0.3 by now

    def test_a_guard_over_guarded_members_counts_their_faults_and_each_step_once(self):
        env = self.over_guards({2: bad(), 4: {"reward": 1e6}}, max_magnitude=1e5)
        env.reset()
        for _ in range(5):
            self.step(env, ZERO)
        stats = ng.stats(env)
        assert (stats["faults"], stats["by_kind"]) == (2, {"nan": 1, "magnitude": 1})
        assert stats["steps"] == 5 * getattr(env, "num_envs", 1)


class ByAgentContract(Contract):
    who = ("b", None)

    def simulator_owner(self, env):
        return env

    def member(self, env):
        return env.members["b"]

    def step(self, env, action):
        observations, rewards, terminations, truncations, infos = env.step({"a": 0, "b": action})
        ended = terminations["b"] or truncations["b"]
        assert (terminations["a"] or truncations["a"]) == ended  # a cut is for all
        return observations["b"], rewards["b"], ended, infos.get("b", {}).get("nanguard")
