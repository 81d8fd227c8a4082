"""What the guard remembers of an agent between steps."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..values import Packed


class AgentState:
    """The last good observation, the bad steps in a row, and the worst that health has paid."""

    def __init__(
        self,
        worst_reward: float = 0.0,
        worst_return: float = 0.0,
        worst_objectives: np.ndarray | None = None,
    ) -> None:
        self.worst_reward, self.worst_return = worst_reward, worst_return
        self.worst_objectives = worst_objectives  # once it has been paid a vector
        self.last_good: Packed | None = None
        self.bad_steps, self._return = 0, 0.0

    def begin_episode(self) -> None:
        """Forget all but the worst reward and return."""
        self.last_good, self.bad_steps, self._return = None, 0, 0.0

    def accept(self, observation: Packed | None, reward: float) -> None:
        """Note a healthy step. An agent that waits for its turn has no observation."""
        if observation is not None:
            self.last_good = observation
            self.bad_steps = 0
        self._return = running = self._return + reward
        if reward < self.worst_reward:
            self.worst_reward = reward
        if running < self.worst_return:
            self.worst_return = running

    def accept_all(self, observation: Packed, rewards: Sequence[float]) -> None:
        """Note healthy steps in a row, of which the last had that observation."""
        self.last_good, self.bad_steps = observation, 0
        returns = list(itertools.accumulate(rewards, initial=self._return))
        self._return = returns[-1]
        self.worst_reward = min(self.worst_reward, min(rewards))
        self.worst_return = min(self.worst_return, min(returns))

    def accept_objectives(self, paid: np.ndarray | None) -> None:
        """Note a healthy reward's objectives, if it has any."""
        if paid is not None:
            self.worst_objectives = np.minimum(paid, _or_zero(self.worst_objectives))

    def hold(self, repaired: Packed | None) -> None:
        """Note a faulty step, and the observation that was handed on for it."""
        self.last_good = repaired or self.last_good
        self.bad_steps += 1


class BatchReturns:
    """The returns of an AgentState, for every row of a batch at once."""

    def __init__(self, size: int) -> None:
        # One dtype is much quicker than two, so these stay float32 for as long as the rewards do.
        self._keep(np.zeros((3, size), np.float32))
        self._worst_objectives: np.ndarray | None = None

    def _keep(self, rows: np.ndarray) -> None:
        self._returns, self._worst_rewards, self._worst_returns = (row.copy() for row in rows)

    def worst(self) -> tuple[float, float, np.ndarray | None]:
        """The lowest reward, running return and objectives of any row, each at most 0."""
        lowest = float(self._worst_rewards.min()), float(self._worst_returns.min())
        return *lowest, self._worst_objectives

    def begin_episode(self, rows: int | np.ndarray) -> None:
        self._returns[rows] = 0

    def accept(self, rewards: object) -> None:
        """Note a step's rewards, which are 0 for its faulty rows."""
        paid, returns = np.asarray(rewards).ravel(), self._returns
        if paid.dtype != returns.dtype:
            if returns.dtype == np.float32:
                self._keep(np.array([returns, self._worst_rewards, self._worst_returns], float))
            paid, returns = paid.astype(float), self._returns
        returns += paid
        np.minimum(self._worst_rewards, paid, out=self._worst_rewards)
        np.minimum(self._worst_returns, returns, out=self._worst_returns)

    def accept_objectives(self, rewards: np.ndarray) -> None:
        """Note a step in which each row's reward is a vector."""
        self._worst_objectives = np.minimum(rewards.min(axis=0), _or_zero(self._worst_objectives))
        self.accept(rewards.reshape(len(rewards), -1).sum(axis=1))


def _or_zero(worst: np.ndarray | None) -> np.ndarray | float:
    return 0.0 if worst is None else worst
