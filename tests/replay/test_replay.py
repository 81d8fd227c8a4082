import random
import threading
import time

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

import nanguard_env as ng
from nanguard_env.incidents import format

from ..buggy_envs import PriceTable, Small, floats
from ..helpers import NAN, Scripted, bad, episode, files, incidents, nanguard
from .tiers import slow_except


class Noisy(Small):
    """Random observations from the named source, and a fault when a rare one comes up."""

    length = 30

    def __init__(self, source="np_random", fixed=False):
        self.source, self.fixed = source, fixed
        self.rng = np.random.default_rng()
        self.legacy, self.own = np.random.RandomState(), random.Random()

    def draw(self):
        return {
            "np_random": lambda: self.np_random.normal(),
            "own generator": self.rng.normal,
            "own RandomState": self.legacy.randn,
            "own Random": lambda: self.own.gauss(0, 1),
            "np.random": np.random.randn,
            "random": lambda: random.gauss(0, 1),
            "clock": lambda: random.Random(time.perf_counter_ns()).gauss(0, 1),
        }[self.source]()

    def start(self):
        self.x = self.draw()

    def act(self, action):
        noise = self.draw()
        self.x += noise + float(action[0])
        return NAN if noise > 2.9 and not self.fixed else 0.0

    def observe(self):
        return floats(self.x, 0)


SOURCES = ["np_random", "own generator", "own RandomState", "own Random", "np.random", "random"]


def run_until_faults(envs, between_steps=lambda: None):
    for env in envs:
        env.reset()
    while min(ng.stats(env)["faults"] for env in envs) < 2:
        for env in envs:
            if env.step(env.action_space.sample())[3]:
                env.reset()
            between_steps()


@pytest.mark.parametrize("source", slow_except(SOURCES, "np.random"))
def test_unseeded_episodes_replay_though_others_draw_from_the_same_generators(source):
    rng = np.random.default_rng(0)

    def trainer():
        if rng.random() < 0.2:
            np.random.rand(), random.random()

    run_until_faults([ng.guard(Noisy(source), max_incidents=2) for _ in range(2)], trainer)
    for path in files():
        result = ng.replay(path, lambda: Noisy(source), locate=False)
        assert (result.reproduced, result.first_mismatch) == (True, None), result.message


def test_an_unseeded_first_episode_replays_without_making_the_generator_early():
    class SeedsItself(Noisy):
        def start(self):
            self.had_generator = self._np_random is not None
            super().start()

        def act(self, action):
            return super().act(action) + (NAN if self.t == 5 else 0)

    env = ng.guard(SeedsItself())
    episode(env)
    assert not env.unwrapped.had_generator
    assert ng.replay(files()[0], SeedsItself).reproduced


def test_state_that_outlives_reset_replays_from_the_earlier_episodes():
    env = ng.guard(PriceTable())
    for _ in range(3):
        episode(env)
    (incident,) = incidents()
    assert (incident.episode, incident.step) == (3, 37)
    assert ng.replay(incident.path).reproduced
    assert ng.replay(incident.path, PriceTable()).reproduced


def test_an_env_that_cannot_be_copied_replays_too():
    def make():
        env = PriceTable()
        env.lock = threading.Lock()
        return env

    env = ng.guard(make())
    for _ in range(3):
        episode(env)
    assert ng.replay(files()[0], make()).reproduced


@pytest.mark.parametrize(
    "env_id", slow_except(["Pendulum-v1", "Hopper-v5", "CartPole-v1"], "CartPole-v1")
)
def test_gymnasium_envs_replay_exactly_from_the_file_alone(env_id):
    env = ng.guard(env_id, max_magnitude={"reward": 5, "observation": 1.5}, fault_budget=None)
    env.action_space.seed(0)
    for number in range(12):
        episode(env, seed=None if number else 0)
    assert files()
    assert all(ng.replay(path, locate=False).reproduced for path in files())


def test_the_four_outcomes():
    run_until_faults([ng.guard(Noisy())])
    path = incidents()[0].path
    assert ng.replay(path, Noisy).outcome == "reproduced"
    fixed = ng.replay(path, Noisy(fixed=True))
    assert (fixed.outcome, fixed.reproduced, fixed.fault) == ("fixed", False, None)
    other = ng.replay(path, lambda: Noisy("clock"))
    assert (other.outcome, other.reproduced, other.first_mismatch) == ("differed", False, 0)
    assert ng.replay(path, lambda: Scripted({0: {"raises": OSError()}})).outcome == "differed"


def test_the_same_fault_after_a_difference_is_not_called_reproduced():
    episode(ng.guard(Scripted({5: bad()})))
    result = ng.replay(files()[0], Scripted({3: {"reward": 7.0}, 5: bad()}))
    assert (result.reproduced, result.first_mismatch, result.fault.step) == (False, 3, 5)
    assert "step 3" in result.message


@pytest.mark.parametrize("line", [bad(at=0), bad(float("inf")), {"reward": NAN}])
def test_another_fault_is_not_called_reproduced(line):
    episode(ng.guard(Scripted({5: bad()})))
    assert ng.replay(files()[0], Scripted({5: line})).outcome == "differed"


def test_a_difference_is_found_in_a_step_long_since_packed_away():
    episode(ng.guard(Scripted({2500: bad()}, length=2500)))
    changed = Scripted({77: bad(1.5), 2500: bad()}, length=2500)
    assert ng.replay(files()[0], changed, locate=False).first_mismatch == 77


def test_actions_come_back_in_the_type_and_dtype_that_was_sent():
    sent = [1, np.int64(0), np.int32(1), np.array(0), np.array([1], np.uint8)]
    make = lambda: Scripted({5: bad()}, action_space=gym.spaces.Discrete(2))  # noqa: E731
    env, again = ng.guard(make()), make()
    env.reset()
    for action in sent:
        env.step(action)
    ng.replay(files()[0], again, locate=False)
    assert list(map(repr, again.received)) == list(map(repr, sent))


def test_default_arguments_never_pass_for_a_fix():
    env = Scripted({2: {"raises": OSError()}})
    with pytest.raises(OSError):
        episode(ng.guard(env))
    for given in (None, Scripted):
        result = ng.replay(files()[0], given)
        assert result.outcome == "impossible"
        assert "--env train.py:make_env" in result.message


class TakesOptions(Scripted):
    def reset(self, *, seed=None, options=None):
        self.script = {2: bad()} if options and options.get("start") is not None else {}
        return super().reset(seed=seed)


@pytest.mark.parametrize(
    ("start", "outcome"), [(np.arange(3), "reproduced"), (threading.Lock(), "impossible")]
)
def test_reset_options_that_json_cannot_hold_never_lose_the_incident(start, outcome):
    episode(ng.guard(TakesOptions()), options={"start": start})
    assert ng.replay(files()[0], TakesOptions).outcome == outcome


def test_env_arguments_that_a_file_cannot_hold_come_from_the_registry_or_are_named():
    gym.register(
        "Held-v0", Scripted, kwargs={"script": {2: bad()}, "action_space": Small.action_space}
    )
    episode(ng.guard("Held-v0", record_dir="registered"))
    assert ng.replay(files("registered")[0]).reproduced
    episode(ng.guard(gym.make("Held-v0", observation_space=Scripted().observation_space)))
    assert "arguments that a file cannot hold" in ng.replay(files()[0]).message


def test_an_episode_past_the_memory_limit_says_so():
    episode(ng.guard(Scripted({9000: bad()}, length=9000), max_history_mb=0.1))
    result = ng.replay(files()[0], Scripted)
    assert result.outcome == "impossible"
    assert "max_history_mb=0.1" in result.message


@pytest.mark.parametrize("as_wrapper", [False, True])
@pytest.mark.parametrize("entry_point", ["os:mkdir", "pathlib:Path.mkdir", "pip.__main__:x"])
def test_it_calls_nothing_from_a_file_but_envs_and_wrappers(entry_point, as_wrapper, tmp_path):
    episode(ng.guard("CartPole-v1", max_magnitude=0.5))
    incident, forged = incidents()[0], {"entry_point": entry_point, "kwargs": {"path": "made"}}
    incident._recipe.update({"wrappers": [forged]} if as_wrapper else forged)
    with open("forged.npz", "wb") as file:
        format.write(incident, file)
    result = ng.replay("forged.npz")
    assert result.outcome == "impossible"
    assert "refuses" in result.message or "does not run" in result.message
    assert not (tmp_path / "made").exists()


def test_it_writes_nothing_and_leaves_the_global_generators_alone():
    run_until_faults([ng.guard(Noisy("np.random"))])
    before, states = files(), (np.random.get_state()[1].tobytes(), np.random.get_state()[2:])
    python_state = random.getstate()
    assert ng.replay(before[0], lambda: ng.guard(Noisy("np.random"))).reproduced
    assert files() == before
    assert (np.random.get_state()[1].tobytes(), np.random.get_state()[2:]) == states
    assert random.getstate() == python_state


@pytest.mark.slow
def test_a_module_that_registers_the_id_is_imported_in_the_new_process(tmp_path, monkeypatch):
    (tmp_path / "my_envs.py").write_text(
        "import gymnasium as gym\nfrom tests.helpers import Scripted, bad\n"
        "gym.register('Mine-v0', lambda: Scripted({2: bad()}))\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    episode(gym.make(ng.register("my_envs:Mine-v0")))
    assert nanguard("replay", files()[0]).returncode == 0


class Dropout(gym.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.dice = {"sensors": [np.random.default_rng()]}

    def observation(self, observation):
        return observation * (NAN if self.dice["sensors"][0].random() < 0.02 else 1)


def test_a_generator_deep_inside_a_wrapper_is_restored():
    run_until_faults([ng.guard(Dropout(Scripted()))])
    assert all(ng.replay(path, lambda: Dropout(Scripted())).reproduced for path in files())


@pytest.mark.slow
def test_a_global_draw_that_the_guard_did_not_follow_never_passes_for_a_fix():
    class RareDraw(Scripted):
        def _result(self):
            self.script = {150: bad()} if self.t == 150 and np.random.rand() < 0.5 else {}
            return super()._result()

    env = ng.guard(RareDraw(length=150))
    np.random.seed(0)  # it gives 0.55 next, and after this seed 0.42
    env.reset()
    for step in range(150):
        np.random.seed(int(step == 149))
        env.step(env.action_space.sample())
    assert ng.replay(files()[0], RareDraw(length=150)).outcome == "impossible"


def test_another_exception_of_the_same_type_is_not_called_reproduced():
    def raising(text):
        return Scripted({2: {"raises": ValueError(text)}})

    episode(ng.guard(raising("diverged after 0.31 s"), recover_from=ValueError))
    assert ng.replay(files()[0], raising("diverged after 0.29 s")).reproduced
    assert not ng.replay(files()[0], raising("a typo")).reproduced


@pytest.mark.parametrize("argument", [np.float32, pd.Timestamp(0)])
def test_an_argument_that_would_come_back_changed_counts_as_lost(argument):
    gym.register("Odd-v0", lambda anything: Scripted({2: bad()}))
    episode(ng.guard(gym.make("Odd-v0", anything=argument)))
    assert "arguments that a file cannot hold" in ng.replay(files()[0]).message


class Remaking(Noisy):
    """Makes its generators afresh in each reset, from the system if there is no seed."""

    def reset(self, *, seed=None, options=None):
        self.steady, self.rng = np.random.default_rng(7), np.random.default_rng(seed)
        return super().reset(seed=seed)

    def draw(self):
        return (self.rng.normal() + self.np_random.normal() + self.steady.normal()) / 1.5


class Reseeding(Noisy):
    def reset(self, *, seed=None, options=None):
        self.np_random, _ = gym.utils.seeding.np_random(seed)
        return super().reset()


@pytest.mark.parametrize("kind", [Remaking, Reseeding])
@pytest.mark.parametrize("seed", [None, 3])
def test_generators_that_are_made_in_each_reset_replay(kind, seed):
    def make():
        return gym.wrappers.TransformReward(kind(), lambda r: NAN)

    env = ng.guard(make(), max_incidents=20, fault_budget=None)
    for number in range(6):
        env.reset(seed=None if number else seed)
        env.step(env.action_space.sample())
    assert [ng.replay(path, make, locate=False).outcome for path in files()] == ["reproduced"] * 6


class Leaky(Scripted):
    def __init__(self, leak=False):
        super().__init__({2: bad()} if leak else {})


class Spoiling(gym.RewardWrapper):
    def reward(self, reward):
        return NAN if reward < -0.15 else reward


gym.register("Leaky-v0", Leaky)


@pytest.mark.parametrize(
    ("make", "lacking"),
    [
        (lambda: gym.make("Leaky-v0", leak=True), "the argument leak=True"),
        (lambda: Spoiling(gym.make("Leaky-v0")), "the wrapper Spoiling"),
    ],
)
def test_an_env_that_lacks_part_of_the_recorded_one_says_so(make, lacking):
    episode(ng.guard(make()))
    path = incidents()[0].path
    assert "lacks" not in ng.replay(path, make, locate=False).message
    result = ng.replay(path, "Leaky-v0")
    assert (result.outcome, lacking in result.message) == ("impossible", True)
    on_purpose = ng.replay(path, lambda: gym.make("Leaky-v0"))
    assert (on_purpose.outcome, lacking in on_purpose.message) == ("fixed", True)


def test_the_recorded_class_gets_the_recorded_arguments_and_wrappers():
    episode(ng.guard(Leaky(leak=True), record_dir="argument"))
    episode(ng.guard(Spoiling(Leaky()), record_dir="wrapper"))
    for (path,) in (files("argument"), files("wrapper")):
        assert ng.replay(path).reproduced
        assert ng.replay(path, Leaky).reproduced


class Camera(gym.Env):
    """From the step `smudged` on, for ten steps, one pixel differs."""

    observation_space = gym.spaces.Box(0, 255, (200, 200, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, smudged=-99):
        self.smudged = smudged

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((200, 200, 3), np.uint8), {}

    def step(self, action):
        self.t += 1
        frame = np.full((200, 200, 3), self.t % 256, np.uint8)
        frame[9, 9, 0] ^= 0 <= self.t - self.smudged < 10
        return frame, np.nan if self.t == 300 else 0.0, False, self.t == 300, {}


@pytest.mark.parametrize(("smudged", "mismatch"), [(-99, None), (50, 56), (295, 295)])
def test_early_frames_are_compared_now_and_then_and_the_last_ones_all(smudged, mismatch):
    episode(ng.guard(Camera()), 0)
    result = ng.replay(files()[0], lambda: Camera(smudged), locate=False)
    assert (result.first_mismatch, result.reproduced) == (mismatch, mismatch is None)
