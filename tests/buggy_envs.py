"""Small envs with one realistic bug each. `# origin` marks the line that makes the bad value."""

import inspect
import io
import math
from collections import deque

import gymnasium as gym
import mujoco
import numpy as np
import pandas as pd
from gymnasium.spaces import Box, Dict, Discrete

BUGGY = {}


def floats(*values):
    return np.array(values, dtype=np.float32)


class Small(gym.Env):
    observation_space = Box(-np.inf, np.inf, (2,), np.float32)
    action_space = Box(-1, 1, (1,), np.float32)
    length = 200

    def __init_subclass__(cls):
        if cls.__module__ == __name__:
            BUGGY[cls.__name__] = cls

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        self.start()
        return self.observe(), {}

    def step(self, action):
        self.t += 1
        reward = self.act(action)
        return self.observe(), reward, False, self.t >= self.length, {}


def origin_line(env_class):
    """The marked line's number, or None if no line of Python makes the fault."""
    lines, first = inspect.getsourcelines(env_class)
    return next((first + at for at, line in enumerate(lines) if line.endswith("# origin\n")), None)


class HeadingToGoal(Small):
    """0 / 0 when the agent is pressed against the wall where the goal is."""

    def start(self):
        self.position = self.np_random.uniform(0, 1, 2)

    def act(self, action):
        self.position = np.clip(self.position + 0.05 * action[0], 0, 3)
        return -1.0

    def observe(self):
        offset = np.array([3.0, 3.0]) - self.position
        return (offset / np.linalg.norm(offset)).astype(np.float32)  # origin


class DrainingTank(Small):
    """The root of a level that has gone below zero, beside a harmless np.where."""

    def start(self):
        self.level = 5.0

    def act(self, action):
        flow = np.where(action > 0, np.sqrt(action), 0.0)
        self.level += 0.3 * float(action[0]) + 0.01 * float(flow[0])
        return 0.0

    def observe(self):
        speed = np.sqrt(2 * 9.81 * self.level)  # origin
        return floats(self.level, speed)


class LogWealth(Small):
    """The logarithm of wealth that fees have eaten."""

    def start(self):
        self.wealth, self.held = 1.0, 0.0

    def act(self, action):
        self.wealth -= 0.004 * abs(float(action[0]) - self.held)
        self.held = float(action[0])
        return float(np.log(self.wealth))  # origin

    def observe(self):
        return floats(self.wealth, self.held)


class PriceTable(Small):
    """One NaN cell in an array of prices, which a cursor reaches in the third episode."""

    def __init__(self):
        rows = [f"{100 + i % 7},{'' if i == 437 else 5}" for i in range(3000)]
        self.prices = np.genfromtxt(rows, delimiter=",")  # origin
        self.cursor = 0

    def start(self):
        pass

    def act(self, action):
        self.cursor = (self.cursor + 1) % len(self.prices)
        return 0.0

    def observe(self):
        return self.prices[self.cursor].astype(np.float32)


class MarketFrame(Small):
    """A gap in a CSV file, read with pandas."""

    def __init__(self):
        text = "day,close\n" + "\n".join(f"d{i},{'' if i == 150 else 10 + i}" for i in range(300))
        self.frame = pd.read_csv(io.StringIO(text))  # origin

    def start(self):
        pass

    def act(self, action):
        return float(action[0] * (self.frame["close"].iloc[self.t] - self.frame.loc[0, "close"]))

    def observe(self):
        return floats(self.t, 0)


class ConstantFeature(Small):
    """A feature that never varies, divided by its range."""

    def __init__(self):
        raw = np.stack([np.arange(300.0), np.full(300, 7.0)], axis=1)
        self.features = (raw - raw.min(0)) / (raw.max(0) - raw.min(0))  # origin

    def start(self):
        pass

    def act(self, action):
        return 0.0

    def observe(self):
        return self.features[self.t].astype(np.float32)


class HiddenBattery(Small):
    """Hidden state goes bad long before the end of the episode, where it is first used."""

    def start(self):
        self.charge, self.wear = 1.0, 0.0

    def act(self, action):
        self.charge = max(self.charge - 0.05 * max(float(action[0]) - 0.9, 0) * 10, 0.0)
        self.wear += np.float64(self.charge) * np.log(self.charge)  # origin
        self.wear = 0.99 * self.wear
        return float(self.wear) if self.t == self.length else 0.0

    def observe(self):
        return floats(self.charge, self.t)


class DelayedSensor(Small):
    """A reading passes through a delay line of 20 steps."""

    def start(self):
        self.angle, self.line = 0.0, deque([0.0] * 20, maxlen=20)

    def act(self, action):
        self.angle += 0.02 * float(action[0])
        self.line.append(np.arcsin(self.angle))  # origin
        return 0.0

    def observe(self):
        return floats(self.line[0], 0)


class PythonOverflow(Small):
    """Plain floats overflow without a word, and inf - inf is NaN."""

    def start(self):
        self.gain = 2.0

    def act(self, action):
        if action[0] > 0.99:
            self.gain = self.gain * self.gain  # origin
        return 0.0

    def observe(self):
        error = self.gain - self.gain
        return floats(error, 0)


class StiffSpring(Small):
    """Explicit Euler with too long a step, at the stiffest setting."""

    def start(self):
        self.state = np.array([1.0, 0.0])

    def act(self, action):
        x, v = self.state
        stiffness = 1 + 500 * max(float(action[0]) - 0.95, 0) * 20
        self.state = self.state + 0.1 * np.array([v, -stiffness * x - 5 * v]) * 0.9  # origin
        return 0.0

    def observe(self):
        return self.state.astype(np.float32)


class FedBackAction(Small):
    """The last command is fed back, and grows without bound while staying finite."""

    def start(self):
        self.command = 0.1

    def act(self, action):
        self.command = self.command * (1 + 0.3 * float(action[0])) + 0.01  # origin
        return 0.0

    def observe(self):
        return floats(self.command, 0)


class SoftmaxPortfolio(Small):
    """exp overflows in a softmax without the usual shift."""

    def start(self):
        self.scores = np.zeros(2, np.float32)

    def act(self, action):
        self.scores[0] += action[0]
        return 0.0

    def observe(self):
        weights = np.exp(self.scores)  # origin
        return weights / weights.sum()


class EmptyAverage(Small):
    """The mean of no trades. The NaN is made inside NumPy."""

    def start(self):
        self.trades = []

    def act(self, action):
        if abs(action[0]) > 0.1:
            self.trades.append(float(action[0]))
        return float(np.mean(self.trades)) if self.t == self.length else 0.0  # origin

    def observe(self):
        return floats(len(self.trades), 0)


class SharpeRatio(Small):
    """A ratio to the deviation of returns that are all the same."""

    def start(self):
        self.returns = deque(maxlen=10)

    def act(self, action):
        self.returns.append(float(action[0]) * self.np_random.normal())
        if len(self.returns) < 10:
            return 0.0
        mean = sum(value for value in self.returns) / 10
        return mean / np.std(self.returns)  # origin

    def observe(self):
        return floats(0, 0)


class HalfPrecision(Small):
    """An odometer overflows the float16 that it is stored in."""

    observation_space = Box(-np.inf, np.inf, (2,), np.float16)

    def start(self):
        self.distance, self.buffer = 0.0, np.zeros(2, np.float16)

    def act(self, action):
        self.distance += 500 * float(action[0])
        return 0.0

    def observe(self):
        self.buffer[1] = self.distance  # origin
        return self.buffer.copy()


class Lidar(Small):
    """An infinity that means "nothing there", in one key of a Dict."""

    observation_space = Dict(
        lidar=Box(0, np.inf, (3,), np.float32), speed=Box(-1, 1, (1,), np.float32)
    )

    def start(self):
        self.gap = 1.0

    def act(self, action):
        self.gap = max(self.gap + 0.1 * float(action[0]), 0.0)
        return 0.0

    def observe(self):
        beams = [self.gap * k if self.gap * k < 20 else math.inf for k in (1, 2, 3)]  # origin
        return {"lidar": floats(*beams), "speed": floats(0)}


class RareSpawn(Small):
    """One reset in 30 puts the agent on its target."""

    length = 20

    def start(self):
        self.offset = np.float64(self.np_random.integers(30))

    def act(self, action):
        return 0.0

    def observe(self):
        return floats(1 / self.offset, 0)  # origin


class TimeToCollision(Small):
    """Python raises ZeroDivisionError when the car stands still."""

    def start(self):
        self.speed = 1.0

    def act(self, action):
        self.speed = float(action[0])
        return -min(abs(10.0 / self.speed), 100)  # origin

    def observe(self):
        return floats(self.speed, 0)


class FractionalPower(Small):
    """A negative float to a fractional power is a complex number."""

    def start(self):
        self.stock = 10.0

    def act(self, action):
        self.stock += 0.2 * float(action[0])
        return self.stock**0.5  # origin

    def observe(self):
        return floats(self.stock, 0)


class Orbit(Small):
    """A pull that explodes near the planet, amid constants that are huge and harmless."""

    mass = 6e24

    def start(self):
        self.radius = 7e6

    def act(self, action):
        self.radius = max(self.radius + 1e5 * float(action[0]), 1.0)
        return 0.0

    def observe(self):
        attraction = 6.7e-11 * self.mass
        pull = attraction / self.radius**2  # origin
        return floats(pull, 0)


class DeadEnd(Small):
    """A state with no legal move, in which the episode does not end."""

    action_space = Discrete(3)

    def start(self):
        self.tokens = np.array([20, 20, 20])

    def act(self, action):
        assert self.tokens[action] > 0, "an illegal move"
        self.tokens[action] -= 1
        return 0.0

    def observe(self):
        return floats(self.tokens.sum(), 0)

    def action_masks(self):
        return self.tokens > 0


class MissingReturn(Small):
    """One branch forgets to return its reward."""

    def start(self):
        self.x = 0.0

    def act(self, action):
        self.x += float(action[0])
        if self.x < 50:
            return 1.0

    def observe(self):
        return floats(self.x, 0)


class CompiledSolver(Small):
    """The bad value comes out of a compiled library."""

    def start(self):
        self.load = 0.0

    def act(self, action):
        self.load += float(action[0])
        force = mujoco.mju_norm(np.array([10.0**self.load, 1.0]))
        return -force / (1 + force)

    def observe(self):
        return floats(self.load, 0)
